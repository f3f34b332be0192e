"""A watched job that has stood still past its timeout, where no other rule says why."""

from __future__ import annotations

from collections.abc import Iterator

from hangscope.analyzers import idle, motion, wording
from hangscope.analyzers.activity import activity_of
from hangscope.analyzers.actor import GONE, Actor
from hangscope.analyzers.causes.cause import Cause
from hangscope.analyzers.causes.context import SHORT_WAIT
from hangscope.analyzers.graph import WaitGraph
from hangscope.analyzers.job import Job
from hangscope.analyzers.motion import Motion


def explain_overdue(job: Job, graph: WaitGraph) -> Iterator[Cause]:
    """The user's timeout is what makes this a hang; `attach` has none, and cannot tell."""
    ends = [
        end for end in graph.ends() if not isinstance(end, Actor) or end.process.state not in GONE
    ]
    stuck = [end for end in ends if isinstance(end, Actor) and _is_stuck(end)]
    if not job.is_overdue or len(stuck) < len(ends) or any(map(idle.is_serving, job.leads)):
        return
    assert job.incident
    silence = wording.duration(job.incident.silence)
    for actor in stuck:
        doing = activity_of(actor)
        yield Cause(
            "no-progress",
            "possible",
            [actor],
            lambda culprits, _, doing=doing: (
                f"{culprits.has} made no progress for {silence}, "  # type: ignore[misc]
                f"and {culprits.verb('is', 'are')} {doing}"
            ),
            help=["if this wait is meant to be long, put it in `with hangscope.allow(seconds):`"],
        )


def _is_stuck(actor: Actor) -> bool:
    if (
        not actor.frames
        or idle.is_serving(actor)
        or (actor.process.has_attended_terminal and idle.is_reading_input(actor))
    ):
        return False
    if actor.motion is Motion.POLLING:
        # With changing variables it may be light work between sleeps.
        loop = actor.innermost_loop
        return bool(loop and loop[1].endless) and not motion.has_moved(actor.samples)
    left = actor.wakes_in
    return actor.motion is Motion.BLOCKED and (left is None or left > SHORT_WAIT)
