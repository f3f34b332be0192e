"""A peer that does not answer."""

from __future__ import annotations

from hangscope.analyzers import claims, idling, wording
from hangscope.analyzers.activity import activity_of
from hangscope.analyzers.claims import Claim, Need
from hangscope.analyzers.graph import Cycle, DeadEnd, WaitGraph
from hangscope.analyzers.label import Label
from hangscope.analyzers.liveness import Basis, Kind
from hangscope.analyzers.motion import Motion
from hangscope.analyzers.thread import ThreadNode
from hangscope.model.capture import Descriptor

_LONG_SILENCE = 60.0


def _connections(thread: ThreadNode) -> list[Descriptor]:
    return [own for own in thread.record.descriptors if own.kind == "connection"]


def silent_peer(thread: ThreadNode, graph: WaitGraph) -> DeadEnd | None:
    """Return a dead end for a thread that waits on a connection on which nothing arrives."""
    if not (peers := _connections(thread)) or thread.motion not in (Motion.BLOCKED, Motion.POLLING):
        return None
    if idling.is_serving(thread) or idling.has_tasks(thread):
        return None
    # An event loop that keeps waking has other things to do than this connection.
    is_multiplexed = thread.syscall == "epoll_wait"
    if thread.ends_soon or thread.has_moved or (is_multiplexed and thread.motion is Motion.POLLING):
        return None
    is_long = min(peer.silent_for or 0.0 for peer in peers) > _LONG_SILENCE
    return DeadEnd(Basis.INFERRED if is_long and not is_multiplexed else Basis.GUESSED)


def explain_network(thread: ThreadNode, graph: WaitGraph) -> Label | None:
    if not silent_peer(thread, graph):
        return None
    peers, is_multiplexed = _connections(thread), thread.syscall == "epoll_wait"
    silence = min(peer.silent_for or 0.0 for peer in peers)
    addresses = ", ".join(dict.fromkeys(peer.target for peer in peers[:3]))
    evidence = [f"nothing has passed on this connection for {wording.duration(silence)}"] * bool(
        silence
    )
    evidence += ["the call has no timeout"] * (
        thread.wakes_in is None and not (is_multiplexed or thread.record.task)
    )
    return Label(
        "network-wait",
        lambda culprits, _: f"{culprits.waits} for {addresses}, which does not answer",
        evidence=evidence,
        help=["check that service and the way to it, and give the call a timeout"],
    )


def open_request(thread: ThreadNode, graph: WaitGraph) -> Claim | None:
    """Return a client's claim on the handler of its request, or on a thread that this awaits."""
    # A later request may be meant to end a handoff, as in long polling.
    is_owed = any(other.record.is_request for other in (thread, *graph.nearby_waiters(thread)))
    return Claim(Need.ANSWER) if is_owed and not thread.record.handoff else None


def explain_silence(thread: ThreadNode, graph: WaitGraph) -> Label | None:
    """Label a thread that owes others an answer, but stands in a wait of its own."""
    waiters = list(graph.nearby_waiters(thread))
    is_asked = any(graph.waits[other].kind is Kind.ANSWER for other in waiters)
    if not (is_asked or any(other.record.is_request for other in (thread, *waiters))):
        return None
    if claims.waiting_meeting(thread, graph)[0] or thread.motion.is_work or not thread.user_frames:
        return None
    doing = activity_of(thread)
    return Label(
        "no-answer",
        lambda culprits, _: f"{culprits.is_} {doing}, and an answer is owed",
        evidence=[f"its wait has up to {wording.duration(thread.wakes_in)} to go"]
        if thread.wakes_in
        else [],
        help=["find out why this line does not return, and give its wait a timeout"],
    )


def explain_request_cycle(cycle: Cycle, graph: WaitGraph) -> Label | None:
    threads = cycle.members
    is_own = all(graph.waits[t].kind is Kind.ANSWER and t.record.descriptors for t in threads)
    if cycle.meetings or not is_own:
        return None
    if any(map(idling.holds_up_its_loop, threads)):
        return None
    what = (
        "waits for an answer from its own server"
        if len(threads) == 1
        else "wait for each other's answers"
    )
    return Label(
        "lock-deadlock",
        lambda culprits, _: f"{culprits} {what}",
        evidence=["a server with one thread takes no request while it handles another"],
        help=["call the function directly, or serve each request on a thread of its own"],
    )
