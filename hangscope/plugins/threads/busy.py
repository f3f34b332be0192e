"""A thread that uses a core and gets nowhere."""

from __future__ import annotations

from hangscope.analyzers.graph import DeadEnd, WaitGraph
from hangscope.analyzers.initial_state import keeps_others_alive
from hangscope.analyzers.label import Label
from hangscope.analyzers.liveness import Basis
from hangscope.analyzers.thread import ThreadNode
from hangscope.model.capture import Frame


def idle_loop(thread: ThreadNode, graph: WaitGraph) -> DeadEnd | None:
    """Return a dead end for a thread that spins in a loop which visibly does no work.

    Samples cannot tell any other endless loop from a long one.
    """
    if not (thread.is_in_idle_loop and thread.enclosing_loop):
        return None
    if keeps_others_alive(thread) and not graph.waiters.get(thread):
        return None
    loop = thread.enclosing_loop[1]
    is_sure = loop.endless or (thread.cannot_leave_its_loop and loop.steps)
    return DeadEnd(Basis.INFERRED if is_sure else Basis.GUESSED)


def explain_busy_loop(thread: ThreadNode, graph: WaitGraph) -> Label | None:
    if not (idle_loop(thread, graph) and thread.enclosing_loop):
        return None
    frame, loop = thread.enclosing_loop
    reason = "has no way out" if loop.endless else "does nothing that could end it"
    advice = "find out what should end this loop; wait on an Event or queue, with a timeout"
    if thread.cannot_leave_its_loop and loop.steps:
        steps = " and ".join(f"`{name}`" for name in loop.steps)
        reason = f"cannot end: what it tests changes only by {steps}, which is 0"
        advice = f"make sure that {steps} cannot be 0, or give the loop a limit"
    return Label(
        "busy-loop",
        lambda culprits, _: f"{culprits.is_} spinning in a loop without advancing",
        evidence=[f"the `while` at line {loop.start} {reason}"],
        help=[advice],
        location=thread.locate(Frame(frame.file, loop.start, frame.function)),
    )
