"""What lies behind a place where the waiting ends: who waits for it, and how surely."""

from __future__ import annotations

from hangscope.analyzers import idling, initial_state, releasers
from hangscope.analyzers.graph import Meeting, WaitGraph
from hangscope.analyzers.liveness import Kind
from hangscope.analyzers.motion import Motion
from hangscope.analyzers.node import Node
from hangscope.analyzers.thread import ThreadNode
from hangscope.frameworks import IDLE_THREADS
from hangscope.model.capture import SHORT_WAIT


def waiting_meeting(suspect: Node, graph: WaitGraph) -> tuple[Meeting | None, bool]:
    """The nearest operation that this holds up, and whether each link to it is certain."""
    is_certain = True
    for layer in graph.behind([suspect]):
        meetings = [node for node in layer if isinstance(node, Meeting)]
        links: list[Node] = [*meetings] or layer
        is_certain &= any(graph.waits[node].is_certain for node in links)
        if meetings:
            return max(meetings, key=lambda meeting: len(meeting.calls)), is_certain
    return None, False


def waiters_by(kind: Kind, suspect: Node, graph: WaitGraph) -> list[ThreadNode]:
    """The threads whose wait of this kind leads to `party`, nearest first."""
    return [other for other in graph.nearby_waiters(suspect) if graph.waits[other].kind is kind]


def own_wait(thread: ThreadNode, graph: WaitGraph) -> Kind | None:
    """The kind of a wait that is known, though whom it waits for is not."""
    return graph.waits[thread].kind if thread in graph.waits else None


def is_lasting(thread: ThreadNode) -> bool:
    """Whether its wait has no end in sight, as far as the wait itself shows."""
    if thread.innermost_loop and thread.innermost_loop[1].endless and not thread.motion.is_work:
        return True
    return thread.syscall is not None and (thread.wakes_in is None or thread.wakes_in > SHORT_WAIT)


def is_sealed(thread: ThreadNode) -> bool:
    """Whether the timeout has passed, only its own process could move it, and nothing there will.

    The solver weighs the user's threads. It leaves out those of libraries, and that whoever
    wakes from a single sleep may go on to send a signal, or to exit.
    """
    record, loop = thread.record, thread.loop
    is_private = bool(record.handoff or (record.lock and not record.lock.is_shared))
    is_idling = loop is not None and idling.only_stays_alive(thread)
    libraries = (o for o in thread.siblings if not (o.user_frames or o.is_in(*IDLE_THREADS)))
    return (
        thread.job.is_overdue
        and (is_idling or (is_private and _is_dormant(thread)))
        and all(map(_is_dormant, libraries))
        and not thread.process.handles_user_signals
        and not any(
            initial_state.is_yet_to_wake(o) and not o.loop for o in releasers.own_relatives(thread)
        )
    )


def _is_dormant(thread: ThreadNode) -> bool:
    return thread.motion is Motion.BLOCKED and thread.syscall == "futex" and thread.wakes_in is None
