"""A peer that does not answer."""

from __future__ import annotations

from hangscope.analyzers import context, idling, wording
from hangscope.analyzers.activity import activity_of
from hangscope.analyzers.cause import Cause
from hangscope.analyzers.graph import Cycle, WaitGraph
from hangscope.analyzers.liveness import Kind, State
from hangscope.analyzers.motion import Motion
from hangscope.analyzers.thread import ThreadNode

_LONG_SILENCE = 60.0


def explain_network(thread: ThreadNode, graph: WaitGraph) -> Cause | None:
    peers = [
        descriptor for descriptor in thread.record.descriptors if descriptor.kind == "connection"
    ]
    if (
        not peers
        or thread.motion not in (Motion.BLOCKED, Motion.POLLING)
        or idling.is_serving(thread)
        or idling.has_tasks(thread)
    ):
        return None
    # An event loop that keeps waking has other things to do than this connection.
    is_multiplexed = thread.syscall == "epoll_wait"
    if thread.ends_soon or thread.has_moved or (is_multiplexed and thread.motion is Motion.POLLING):
        return None
    silence = min((peer.silent_for or 0.0 for peer in peers), default=0.0)
    addresses = ", ".join(dict.fromkeys(peer.target for peer in peers[:3]))
    evidence = [f"nothing has passed on this connection for {wording.duration(silence)}"] * bool(
        silence
    )
    evidence += ["the call has no timeout"] * (
        thread.wakes_in is None and not (is_multiplexed or thread.record.task)
    )
    return Cause(
        "network-wait",
        "likely" if silence > _LONG_SILENCE and not is_multiplexed else "possible",
        [thread],
        lambda culprits, _: f"{culprits.waits} for {addresses}, which does not answer",
        evidence=evidence,
        help=["check that service and the way to it, and give the call a timeout"],
    )


def explain_silence(thread: ThreadNode, graph: WaitGraph) -> Cause | None:
    """Others wait for its answer, and it stands in a wait of its own that has no end in sight."""
    behind = [thread, *graph.nearby_waiters(thread)]
    is_asked = any(graph.waits[other].kind is Kind.ANSWER for other in behind[1:])
    if not (is_asked or any(other.record.is_request for other in behind)):
        return None
    if context.waiting_meeting(thread, graph)[0] or not (thread.is_alive and thread.user_frames):
        return None
    if (
        thread.own_state(None) is not State.STUCK
        or not context.is_lasting(thread)
        or thread in graph.waits
    ):
        return None
    # A later request may be meant to end this one's wait, as in long polling.
    may_be_meant = not is_asked and thread.record.handoff is not None
    doing = activity_of(thread)
    return Cause(
        "no-answer",
        "likely" if thread.syscall == "sleep" else "possible",
        [thread],
        lambda culprits, _: f"{culprits.is_} {doing}, and an answer is owed",
        evidence=[f"its wait has up to {wording.duration(thread.wakes_in)} to go"]
        if thread.wakes_in
        else [],
        help=["find out why this line does not return, and give its wait a timeout"],
        status="inconclusive" if may_be_meant else "hang",
    )


def explain_request_cycle(cycle: Cycle, graph: WaitGraph) -> Cause | None:
    threads = cycle.members
    is_own = all(graph.waits[t].kind is Kind.ANSWER and t.record.descriptors for t in threads)
    if cycle.meetings or not is_own or any(thread.ends_soon for thread in threads):
        return None
    if any(map(idling.holds_up_its_loop, threads)):
        return None
    what = (
        "waits for an answer from its own server"
        if len(threads) == 1
        else "wait for each other's answers"
    )
    return Cause(
        "lock-deadlock",
        "confirmed" if cycle.is_certain else "likely",
        threads,
        lambda culprits, _: f"{culprits} {what}",
        evidence=["a server with one thread takes no request while it handles another"],
        help=["call the function directly, or serve each request on a thread of its own"],
        is_deadlock=True,
    )
