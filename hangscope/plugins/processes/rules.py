"""This plug-in's rules."""

from __future__ import annotations

from hangscope.analyzers.graph import Cycle
from hangscope.analyzers.rules import Clue, Depth, Rule, Rules
from hangscope.analyzers.thread import ThreadNode
from hangscope.plugins.processes import (
    children,
    forks,
    lost_workers,
    pipes,
    pools,
    silent_children,
)

RULES = Rules(
    waits=[
        Rule(Clue.WORKERS, children.child_wait),
        Rule(Clue.WORKERS, pools.pool_wait),
        Rule(Clue.PRIMITIVE, pipes.pipe_wait),
        Rule(Clue.REACH, children.wrapper_wait),
    ],
    notes=[forks.notes, lost_workers.notes],
    polling_frames=[pools.POOL_KEEPER],
    obstacles=[silent_children.unflushed_output],
    dead_ends=[
        forks.lost_in_fork,
        lost_workers.lost_result,
        pipes.foreign_reader,
        pipes.held_open,
        silent_children.idle_turning,
    ],
    labels=[
        Rule(Depth.ORIGIN, lost_workers.explain_dead_worker, ThreadNode),
        Rule(Depth.ORIGIN, forks.explain_fork, ThreadNode),
        Rule(Depth.OWN_WAIT, pipes.explain_pipe_cycle, Cycle),
        Rule(Depth.OWN_WAIT, pipes.explain_open_pipe, ThreadNode),
        Rule(Depth.FUTILITY, lost_workers.explain_lost_result, ThreadNode),
        Rule(Depth.HOLDING, silent_children.explain_idle_turning, ThreadNode),
        Rule(Depth.HOLDING, pipes.explain_unread_pipe, ThreadNode),
    ],
)
