"""A thread that uses a core and gets nowhere."""

from __future__ import annotations

from hangscope.analyzers.actor import Actor
from hangscope.analyzers.causes import context
from hangscope.analyzers.causes.cause import Cause
from hangscope.analyzers.graph import WaitGraph
from hangscope.model import Frame


def explain_busy_loop(actor: Actor, graph: WaitGraph) -> Cause | None:
    """Only a loop that visibly does no work: samples cannot tell any other from a long one."""
    if not (actor.is_in_idle_loop and actor.innermost_loop):
        return None
    frame, loop = actor.innermost_loop
    # It may be waiting, wastefully, for something that is on its way.
    may_end = any(
        other.motion.is_work or (other.user_frames and context.ends_soon(other))
        for other in actor.relatives
    )
    if may_end and (not loop.endless or not graph.waiters.get(actor)):
        return None
    reason = "has no way out" if loop.endless else "does nothing that could end it"
    return Cause(
        "busy-loop",
        "likely" if loop.endless else "possible",
        [actor],
        lambda culprits, _: f"{culprits.is_} spinning in a loop without advancing",
        evidence=[f"the `while` at line {loop.start} {reason}"],
        help=["find out what should end this loop; wait on an Event or queue, with a timeout"],
        location=actor.locate(Frame(frame.file, loop.start, frame.function)),
    )
