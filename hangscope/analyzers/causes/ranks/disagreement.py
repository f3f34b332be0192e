"""Ranks whose Flight Recorder logs disagree on the collective in which a group is stuck."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import replace

from hangscope.analyzers.actor import Actor
from hangscope.analyzers.call import Call
from hangscope.analyzers.causes.cause import Cause
from hangscope.analyzers.causes.ranks.mismatch import Side, explain_mismatch
from hangscope.analyzers.graph import Meeting, WaitGraph
from hangscope.analyzers.torch_facts import EQUAL_INPUTS, ROOTED
from hangscope.model import Operation

GroupKey = Hashable
_MOST_TRIED = 3


def recorded_mismatches(graph: WaitGraph) -> Iterator[tuple[GroupKey, Cause]]:
    """At most one for each group. It sees ranks that have gone on, or ended, too."""
    stuck: dict[GroupKey, list[Meeting]] = defaultdict(list)
    for meeting in graph.meetings:
        if meeting.call.number and meeting.call.group.operations:
            stuck[meeting.call.group.key].append(meeting)
    for key, meetings in stuck.items():
        held = {actor.rank: (actor, call) for m in meetings for actor, call in m.calls.items()}
        numbers = sorted({meeting.call.number or 0 for meeting in meetings})[:_MOST_TRIED]
        # A broadcast lets some ranks go on to the next collective, where they then wait.
        before = _sides(meetings[0], numbers[0] - 1, held)
        names = {call.operation for side in before for call in side.values()}
        if len(names) > 1 and names & ROOTED.keys():
            yield key, explain_mismatch(before, "confirmed")
            continue
        earliest = (_sides(meetings[0], number, held) for number in numbers)
        if sides := next((sides for sides in earliest if len(sides) > 1), None):
            yield key, explain_mismatch(sides, "confirmed")


def _sides(meeting: Meeting, number: int, held: dict[int | None, tuple[Actor, Call]]) -> list[Side]:
    job, group = meeting.first.job, meeting.call.group
    made = [
        (rank, own, op)
        for rank in group.ranks
        if (own := job.group_of(rank, group))
        for op in [op for op in own.collectives if op.number == number and op.name][:1]
    ]
    if any(op.dtypes == [""] for _, _, op in made):  # a log gives sizes alone
        made = [(rank, own, _as_in_a_log(op)) for rank, own, op in made]
    sides: dict[Hashable, Side] = defaultdict(dict)
    for rank, own, logged in made:
        actor, call = held.get(rank) or (job.main(job.ranks[rank]), None)
        if call is None or call.number != number:
            call = Call(logged.name, logged.name, own, number=number)
        sides[signature(logged)][actor] = replace(call, inputs=inputs(logged))
    return list(sides.values())


def _as_in_a_log(operation: Operation) -> Operation:
    name = "all_reduce" if operation.name == "barrier" else operation.name
    return Operation(operation.number, name, [[sum(map(math.prod, operation.sizes))]], [""])


def signature(operation: Operation) -> Hashable:
    """What must be the same on all ranks."""
    if operation.name not in EQUAL_INPUTS:
        return operation.name
    # Backends see a flat buffer, so [2, 3] and [6] are one size.
    return operation.name, sum(map(math.prod, operation.sizes)), frozenset(operation.dtypes)


def inputs(operation: Operation) -> str:
    """`Float[2, 3]`"""
    shown = [
        f"{dtype}{size}" for dtype, size in zip(operation.dtypes, operation.sizes, strict=False)
    ]
    return ", ".join(shown[:2]) + ", …" * (len(shown) > 2)
