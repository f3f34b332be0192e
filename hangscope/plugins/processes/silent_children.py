"""A child that lives, and will not send what its parent waits for."""

from __future__ import annotations

from hangscope.analyzers import context, idling, wording
from hangscope.analyzers.cause import Cause
from hangscope.analyzers.graph import WaitGraph
from hangscope.analyzers.liveness import Kind
from hangscope.analyzers.motion import Motion, only_ticks
from hangscope.analyzers.thread import ThreadNode
from hangscope.plugins.processes.pools import is_helper


def _readers(child: ThreadNode, graph: WaitGraph) -> list[ThreadNode]:
    waiters = context.waiters_by(Kind.MESSAGE, child, graph)
    still = (w for w in waiters if w.motion is Motion.BLOCKED and w.wakes_in is None)
    return [waiter for waiter in still if list(graph.targets(waiter)) == [child]]


def explain_unflushed(child: ThreadNode, graph: WaitGraph) -> Cause | None:
    """One who reads all of a server's output is content to wait; one who reads a line is not."""
    if not (child.process.has_unflushed_output and idling.is_serving(child)):
        return None
    readers = [r for r in _readers(child, graph) if "readline(" in idling.line_text(r)]
    if not (readers := [r for r in readers if r.innermost_loop is None or r.record.title]):
        return None
    who = wording.subject([child])
    return Cause(
        "no-answer",
        "likely",
        readers,
        lambda culprits, _: f"{culprits.waits} for a line that {who} has printed, and not flushed",
        evidence=[f"{who} is waiting for requests, with text in the buffer of its `sys.stdout`"],
        help=["start the child with `python -u`, or print with flush=True"],
        roots=[child],
        fault="code",
    )


def explain_idle_turning(child: ThreadNode, graph: WaitGraph) -> Cause | None:
    """Only its parent could change what its loop sees, and that waits for it."""
    loop = child.loop
    if not (loop and loop.endless and loop.is_sealed) or child.motion is not Motion.POLLING:
        return None
    if not (only_ticks(child.samples) and (readers := _readers(child, graph))):
        return None
    others = [other for other in (*readers[0].relatives, *child.siblings) if other is not child]
    may_feed = (o for o in others if (o.user_frames or not o.is_python) and not is_helper(o))
    if (
        child.has_counted
        or idling.is_parked(child)
        or readers[0].process.listening
        or any(may_feed)
    ):
        return None
    return Cause(
        "no-progress",
        "possible",
        [child],
        lambda culprits, waiting: (
            f"{culprits} goes round and sends nothing, while {waiting.waits} for it"
        ),
        evidence=[
            f"the loop at line {loop.start} reads no clock or file, and nobody else is at work"
        ],
        help=["see why that loop passes over what it was given; it may need more than there is"],
        fault="code",
    )
