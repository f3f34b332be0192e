"""This plug-in's rules."""

from __future__ import annotations

from hangscope.analyzers.rules import Clue, Depth, Rule, Rules
from hangscope.analyzers.thread import ThreadNode
from hangscope.plugins.servers import logs, waits

RULES = Rules(
    waits=[Rule(Clue.LOCK, waits.ring_wait)],
    joint_waits=[waits.starving_waits],
    serves=[waits.rests],
    pending_work=[waits.engines],
    dead_ends=[waits.starving],
    labels=[Rule(Depth.OWN_WAIT, waits.explain_starving, ThreadNode)],
    peer_errors=[logs.PEER_ERROR],
    log_patterns=logs.PATTERNS,
    log_rules=logs.LOG_RULES,
)
