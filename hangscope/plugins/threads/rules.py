"""This plug-in's rules."""

from __future__ import annotations

from hangscope.analyzers.graph import Cycle
from hangscope.analyzers.rules import Clue, Depth, Rule, Rules
from hangscope.analyzers.thread import ThreadNode
from hangscope.plugins.threads import (
    busy,
    callbacks,
    dormant,
    exiting,
    gil,
    lock_causes,
    lock_waits,
    polls,
    pools,
    waits,
)

RULES = Rules(
    waits=[
        Rule(Clue.GIL, gil.gil_wait),
        Rule(Clue.LOCK, lock_waits.lock_wait),
        Rule(Clue.LIBRARY, exiting.exit_wait),
        Rule(Clue.LIBRARY, pools.place_wait),
        Rule(Clue.LIBRARY, pools.own_server_wait),
        Rule(Clue.WORKERS, waits.join_wait),
        Rule(Clue.PRIMITIVE, waits.future_wait),
        Rule(Clue.REACH, waits.handoff_wait),
        Rule(Clue.REACH, polls.flag_wait),
        Rule(Clue.GUESS, waits.unnamed_wait),
    ],
    dead_ends=[
        busy.idle_loop,
        exiting.kept_exit,
        gil.blocked_with_gil,
        lock_causes.ownerless_lock,
        dormant.nobody_left,
        pools.leaked_places,
        callbacks.own_thread,
    ],
    notes=[dormant.notes, pools.notes, polls.notes],
    labels=[
        Rule(Depth.ORIGIN, exiting.explain_failed_exit, ThreadNode),
        Rule(Depth.GIL, gil.explain_gil, ThreadNode),
        Rule(Depth.GIL, gil.explain_gil_cycle, Cycle),
        Rule(Depth.OWN_WAIT, lock_causes.explain_ownerless_lock, ThreadNode),
        Rule(Depth.OWN_WAIT, callbacks.explain_callback, ThreadNode),
        Rule(Depth.OWN_WAIT, pools.explain_leak, ThreadNode),
        Rule(Depth.OWN_WAIT, pools.explain_pool_cycle, Cycle),
        Rule(Depth.EXIT, exiting.explain_blocked_exit, ThreadNode),
        Rule(Depth.EXIT, exiting.explain_exit_cycle, Cycle),
        Rule(Depth.FUTILITY, busy.explain_busy_loop, ThreadNode),
        Rule(Depth.FUTILITY, lock_causes.explain_deadlock, Cycle),
        Rule(Depth.HOLDING, lock_causes.explain_stuck_holder, ThreadNode),
    ],
)
