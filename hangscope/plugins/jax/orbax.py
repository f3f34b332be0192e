"""Processes that have told Orbax to save different steps, and so wait at different barriers."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from hangscope.analyzers import wording
from hangscope.analyzers.graph import WaitGraph
from hangscope.analyzers.job import Job
from hangscope.analyzers.label import Label
from hangscope.analyzers.liveness import Basis, State
from hangscope.analyzers.obstacle import Obstacle, Weight
from hangscope.analyzers.thread import ThreadNode
from hangscope.model.diagnosis import Difference
from hangscope.plugins.jax.calls import BARRIER, is_in_orbax
from hangscope.plugins.jax.facts import SAVED_STEP, XLA_WAIT


def different_steps(job: Job, graph: WaitGraph) -> Iterator[Obstacle]:
    """Yield an obstacle if the members of one of Orbax's barriers are finishing different steps.

    A save begins with a barrier for all, so none can be a whole save ahead of another.
    """
    waiting = (thread for meeting in graph.meetings for thread in meeting.calls)
    barriers = (t for t in waiting if (own := t.record.fact(XLA_WAIT)) and own.kind == BARRIER)
    if (waiter := next(filter(is_in_orbax, barriers), None)) is None:
        return
    meeting, sides = graph.meeting_of(waiter), defaultdict[int, list[ThreadNode]](list)
    for main in job.main_threads if meeting else ():
        steps = [s for t in main.process.threads if (s := t.fact(SAVED_STEP)) is not None]
        if meeting and main.rank in meeting.call.group.ranks and len(steps) == 1:
            sides[steps[0]].append(main)
    if len(sides) < 2:
        return
    ordered = sorted(sides.items(), key=lambda side: len(side[1]))
    (odd, few), (usual, many) = ordered[0], ordered[-1]
    culprits = [t for _, side in ordered if len(few) == len(many) or side is not many for t in side]
    ours, theirs = wording.subject(few), wording.subject(many)
    label = Label(
        "collective-mismatch",
        f"{ours.is_} saving step {odd} with Orbax, {theirs} step {usual}",
        evidence=[f"{wording.subject([waiter]).is_} at {graph.waits[waiter].reason}"],
        help=["pass the same `step` to `save` on every process"],
        differences=[Difference("step", [(wording.ranks_of(own), str(n)) for n, own in ordered])],
        is_explained=True,
    )
    held = [thread for side in sides.values() for thread in side]
    yield Obstacle(State.STUCK, Basis.INFERRED, label, culprits, holds_up=held, weight=Weight.SETUP)
