"""This plug-in's rules."""

from __future__ import annotations

from hangscope.analyzers.rules import Clue, Rule, Rules
from hangscope.frameworks import IDLE_THREADS, POLLING_FRAMES, POOL_WAITS, REQUEST_WAITS
from hangscope.plugins.frameworks import advice, stacks, waits

RULES = Rules(
    waits=[Rule(Clue.LIBRARY, waits.worker_wait)],
    idle_frames=IDLE_THREADS,
    polling_frames=POLLING_FRAMES,
    request_frames=REQUEST_WAITS,
    pool_frames=POOL_WAITS,
    loops_left=[stacks.loop_left],
    advisers=[advice.advise],
)
