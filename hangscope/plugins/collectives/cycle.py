"""Ranks that wait for each other."""

from __future__ import annotations

from collections.abc import Sequence

from hangscope.analyzers import wording
from hangscope.analyzers.call import DEVICE, SYNCHRONISING, Call
from hangscope.analyzers.cause import Cause
from hangscope.analyzers.graph import Cycle, WaitGraph
from hangscope.analyzers.node import Node
from hangscope.analyzers.thread import ThreadNode
from hangscope.model.diagnosis import Confidence
from hangscope.plugins.collectives.mesh import explain_divergence, only_condition
from hangscope.plugins.collectives.mismatch import explain_mismatch
from hangscope.plugins.collectives.stalled import stalled


def explain_cycle(cycle: Cycle, graph: WaitGraph) -> Cause | None:
    meetings, threads = cycle.meetings, cycle.threads
    if cycle.is_local or all(meeting.call.has_own_rules for meeting in meetings):
        return None
    inside = set(cycle.nodes)
    calls = {a: call for meeting in meetings for a, call in meeting.calls.items() if a in inside}
    kinds = [meeting.call for meeting in meetings]
    groups = {call.group.key for call in kinds if not call.is_rendezvous}
    is_one_group = len(groups) <= 1 and not any(call.is_point_to_point for call in kinds)
    conflicts = is_one_group and _conflict(kinds)
    exits = cycle.exits
    # A rank that stopped in the middle of a collective, or is late for a rooted one, leaves the
    # others spread over two operations. They only seem to wait for each other.
    if exits and not (conflicts and _holds_without(exits, kinds)):
        return None
    # Stacks in a file do not show groups, so they may be in different ones, behind the same rank.
    is_guess = threads[0].is_recorded and any(call.number is None for call in kinds)
    if exits and is_guess:
        return None
    if not conflicts and any(thread.process.unanswered for thread in calls):
        return stalled(meetings, "likely")

    is_certain = cycle.is_certain
    is_visible = all(call.operation not in (DEVICE, None) for call in kinds)
    confidence: Confidence = "confirmed" if is_certain and is_visible and not exits else "likely"
    if is_guess and not threads[0].process.groups:
        confidence = "likely"
    if not all(call.is_group_known or call.group.count for call in calls.values()):
        confidence = "possible"
    if is_one_group and len(meetings) > 1:
        cause = explain_mismatch([meeting.calls for meeting in meetings], confidence)
        if any(call.is_rendezvous for call in kinds):
            cause.code, cause.fault = "rendezvous-incomplete", "code"
            cause.help = ["every rank must call new_group, in the same order, members or not"]
        return cause
    return explain_divergence(calls, graph, confidence) or _cycle(calls, confidence)


def _conflict(calls: Sequence[Call]) -> bool:
    """Whether two of these are different operations at the same place in the group's order."""
    seen: dict[int | None, Call] = {}
    return any(seen.setdefault(call.number, call).operation != call.operation for call in calls)


def _holds_without(exits: Sequence[Node], calls: Sequence[Call]) -> bool:
    """Whether a conflict stands whatever the ranks outside it do."""
    if all(call.number is not None and call.operation != DEVICE for call in calls):
        return True
    none_halted = all(node.is_alive for node in exits if isinstance(node, ThreadNode))
    return none_halted and all(call.operation in SYNCHRONISING for call in calls)


def _cycle(calls: dict[ThreadNode, Call], confidence: Confidence) -> Cause:
    operations = {call.operation for call in calls.values()}
    if operations in ({"send"}, {"recv"}):
        what = f"all in {next(iter(operations))}"
        advice = "have one rank send first and its peer receive first, or use isend and irecv"
    elif operations <= {"send", "recv"}:
        what = "in transfers that do not pair up"
        advice = "each send needs a recv with the same two ranks, group and tag"
    elif any(call.is_point_to_point for call in calls.values()):
        what = "in a transfer and a collective"
        advice = "each send needs its recv before either rank goes on to a collective"
    else:
        what = "in different process groups"
        advice = "ranks that share several groups must use them in the same order"
    members = sorted(calls, key=lambda thread: thread.rank or 0)
    guarded, condition = only_condition(calls) or (None, None)
    return Cause(
        "collective-cycle",
        confidence,
        members,
        lambda *_: f"{_whole(members)} wait for each other, {what}",
        evidence=[f"only one side has taken the `if` at {condition}"] if condition else [],
        help=[advice],
        shown=guarded,
    )


def _whole(members: Sequence[ThreadNode]) -> wording.Subject:
    ranks = wording.ranks_of(members)
    return wording.ranks_subject(ranks) if ranks else wording.subject(members)
