"""Ranks that wait for each other."""

from __future__ import annotations

from collections.abc import Sequence

from hangscope.analyzers import torch_facts as torch
from hangscope.analyzers import wording
from hangscope.analyzers.calls import DEVICE, Call
from hangscope.analyzers.causes.cause import Cause
from hangscope.analyzers.causes.mismatch import explain_mismatch
from hangscope.analyzers.causes.stalled import stalled
from hangscope.analyzers.graph import Meeting, Node, WaitGraph
from hangscope.analyzers.job import Actor
from hangscope.diagnosis import Confidence


def explain_cycle(cycle: Sequence[Node], graph: WaitGraph) -> Cause | None:
    meetings = [node for node in cycle if isinstance(node, Meeting)]
    if not meetings:
        return None
    inside = set(cycle)
    calls = {a: call for meeting in meetings for a, call in meeting.calls.items() if a in inside}
    kinds = [meeting.call for meeting in meetings]
    groups = {call.group.key for call in kinds if not call.is_rendezvous}
    is_one_group = len(groups) <= 1 and not any(call.is_point_to_point for call in kinds)
    conflicts = is_one_group and _conflict(kinds)
    exits = graph.exits(cycle)
    # A rank that stopped in the middle of a collective, or is late for a rooted one, leaves the
    # others spread over two operations. They only seem to wait for each other.
    if exits and not (conflicts and _holds_without(exits, kinds)):
        return None
    if not conflicts and any(actor.process.unanswered for actor in calls):
        return stalled(meetings, "likely")

    is_certain = all(graph.waits[node].is_certain for node in cycle)
    is_visible = all(call.operation not in (DEVICE, None) for call in kinds)
    confidence: Confidence = "confirmed" if is_certain and is_visible and not exits else "likely"
    if not all(call.is_group_known or call.group.count for call in calls.values()):
        confidence = "possible"
    if is_one_group and len(meetings) > 1:
        return explain_mismatch([meeting.calls for meeting in meetings], confidence)
    return _cycle(calls, confidence)


def _conflict(calls: Sequence[Call]) -> bool:
    """Whether two of these are different operations at the same place in the group's order."""
    seen: dict[int | None, Call] = {}
    return any(seen.setdefault(call.number, call).operation != call.operation for call in calls)


def _holds_without(exits: Sequence[Node], calls: Sequence[Call]) -> bool:
    """Whether a conflict stands whatever the ranks outside it do."""
    if all(call.number is not None and call.operation != DEVICE for call in calls):
        return True
    none_halted = all(node.is_alive for node in exits if isinstance(node, Actor))
    return none_halted and all(call.operation in torch.SYNCHRONISING for call in calls)


def _cycle(calls: dict[Actor, Call], confidence: Confidence) -> Cause:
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
    members = sorted(calls, key=lambda actor: actor.rank or 0)
    return Cause(
        "collective-cycle",
        confidence,
        members,
        lambda *_: (
            f"{wording.ranks_subject(wording.ranks_of(members))} wait for each other, {what}"
        ),
        help=[advice],
    )
