"""What others need of a thread at which the waiting ends, and whether it will give them that."""

from __future__ import annotations

from enum import IntEnum, auto
from typing import NamedTuple

from hangscope.analyzers import idling
from hangscope.analyzers.calls import current_call
from hangscope.analyzers.graph import Meeting, WaitGraph
from hangscope.analyzers.job import Job
from hangscope.analyzers.liveness import Basis, Kind, State
from hangscope.analyzers.motion import Motion
from hangscope.analyzers.node import Node
from hangscope.analyzers.thread import ThreadNode
from hangscope.model.capture import SHORT_WAIT


class Need(IntEnum):
    """What is wanted of a thread, the least pressing first."""

    ANSWER = auto()  # to a request, over which it may take its time
    RESOURCE = auto()  # a lock, or room in a pipe, which it may keep only while it works
    TURN = auto()  # the GIL or an event loop, without which nothing else runs
    ARRIVAL = auto()  # at a meeting


class Claim(NamedTuple):
    need: Need
    is_certain: bool = True  # it is this thread that is needed
    meeting: Meeting | None = None


def claim_on(thread: ThreadNode, graph: WaitGraph) -> Claim | None:
    """Return the most pressing claim of those who wait for the thread, near or far."""
    meeting, is_certain = waiting_meeting(thread, graph)
    if meeting and graph.waits[meeting].is_demanding:
        return Claim(Need.ARRIVAL, is_certain, meeting)
    claims = [claim for rule in thread.job.rules.claims if (claim := rule(thread, graph))]
    for wait in map(graph.waits.__getitem__, graph.nearby_waiters(thread)):
        if wait.is_withheld or wait.kind is Kind.ANSWER:
            held = Need.TURN if wait.kind is Kind.GIL else Need.RESOURCE
            is_certain = wait.basis is not Basis.GUESSED
            claims.append(Claim(held if wait.is_withheld else Need.ANSWER, is_certain))
    return max(claims, key=lambda claim: claim[:2], default=None)


def waiting_meeting(node: Node, graph: WaitGraph) -> tuple[Meeting | None, bool]:
    """Return the nearest operation that a node holds up, and whether each link to it is certain."""
    is_certain = True
    for layer in graph.behind([node]):
        meetings = [waiter for waiter in layer if isinstance(waiter, Meeting)]
        links: list[Node] = [*meetings] or layer
        is_certain &= any(graph.waits[link].is_certain for link in links)
        if meetings:
            return max(meetings, key=lambda meeting: len(meeting.calls)), is_certain
    return None, False


def waiters_by(kind: Kind, node: Node, graph: WaitGraph) -> list[ThreadNode]:
    """Return the threads whose wait of this kind leads to a node, nearest first."""
    return [other for other in graph.nearby_waiters(node) if graph.waits[other].kind is kind]


def own_wait(thread: ThreadNode, graph: WaitGraph) -> Kind | None:
    """Return the kind of a wait that is known, though whom it waits for is not."""
    return graph.waits[thread].kind if thread in graph.waits else None


def is_legible(thread: ThreadNode) -> bool:
    """Whether enough is seen of a thread to rule out that it also waits in a collective."""
    if thread.is_recorded:
        process = thread.process
        is_counted = "dump" in process.origins or any(g.count is not None for g in process.groups)
        return thread.has_stack or is_counted or any(e.kind == "absent" for e in process.log)
    if thread.motion is Motion.UNKNOWN or thread.may_hide_a_call:
        return False
    # Without a stack, a rank that uses a core may be spinning in a collective.
    is_rank = thread.is_whole_rank and thread.is_python
    return not is_rank or bool(thread.frames) or thread.motion is Motion.ADVANCING


def headcount(job: Job, graph: WaitGraph) -> tuple[int, int]:
    """Return how many threads are seen to keep meetings waiting, and how many threads wait."""

    def count() -> tuple[int, int]:
        ends = (end for end in graph.ends() if isinstance(end, ThreadNode) and is_legible(end))
        absent = sum(waiting_meeting(end, graph)[0] is not None for end in ends)
        return absent, sum(isinstance(node, ThreadNode) for node in graph.waits)

    return job.remembered(headcount, count)


def may_meet(thread: ThreadNode, claim: Claim) -> bool:
    """Whether a thread works, or is about to wake, so that it may yet meet the claim."""
    if thread.motion.is_work:
        return not thread.is_in_idle_loop
    if thread.is_recorded:
        return False
    if claim.meeting is None:
        is_nap = thread.own_state(None) is State.IDLE and not (thread.loop and thread.loop.endless)
        return thread.ends_soon or (claim.need is Need.TURN and is_nap)
    is_own_wait = idling.is_sleeping(thread) or (
        thread.motion is Motion.BLOCKED and not thread.record.lock
    )
    is_last_turn = thread.ends_soon or not is_in_own_loop(thread, claim.meeting.first)
    return thread.spins_in_wait or (thread.is_due and is_own_wait and is_last_turn)


def may_be_between_calls(thread: ThreadNode) -> bool:
    """Whether it woke in a collective, and without a count may be in the next one or the same."""
    call = current_call(thread) if thread.motion is Motion.POLLING else None
    return call is not None and call.number is None


def is_in_own_loop(thread: ThreadNode, waiter: ThreadNode) -> bool:
    """Whether it is in a `while` of its own, and not in the training loop that all ranks share."""
    if thread.innermost_loop is None or thread.innermost_loop[1].kind != "while":
        return False
    owner, loop = thread.innermost_loop
    return not any(f.file == owner.file and f.line in loop for f in waiter.user_frames)


def is_lasting(thread: ThreadNode) -> bool:
    """Whether a thread's wait has no end in sight, as far as the wait itself shows."""
    if thread.innermost_loop and thread.innermost_loop[1].endless and not thread.motion.is_work:
        return True
    return thread.syscall is not None and (thread.wakes_in is None or thread.wakes_in > SHORT_WAIT)
