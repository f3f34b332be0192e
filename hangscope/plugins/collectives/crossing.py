"""Where ranks parted that now wait for each other in different groups, by their records."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from functools import reduce
from operator import and_

from hangscope.analyzers.calls import Call
from hangscope.analyzers.graph import Cycle, WaitGraph
from hangscope.analyzers.job import Job
from hangscope.analyzers.liveness import Basis
from hangscope.analyzers.thread import ThreadNode
from hangscope.model.capture import Group, Operation, Process
from hangscope.plugins.collectives.disagreement import put_back, standing_at
from hangscope.plugins.collectives.mismatch import Divergence, mismatch
from hangscope.plugins.collectives.sequences import odd_by_habit, step_of

_Made = tuple[Group, Operation]


def parted_across_groups(cycle: Cycle, graph: WaitGraph, basis: Basis) -> Divergence | None:
    """Find the first collective that some ranks made out of turn, whatever its group.

    Ranks that share all groups of the cycle must make the same calls on them. Where no two do, as
    on a mesh, ranks with like groups are compared, and the odd ones must also break their habit.
    """
    job, calls = cycle.threads[0].job, [meeting.call for meeting in cycle.meetings]
    if any(call.is_point_to_point or not call.group.is_recorded for call in calls):
        return None
    shared = reduce(and_, (call.group.ranks for call in calls)) - job.unseen - job.exited
    is_shared = all(thread.rank in shared for thread in cycle.threads)
    if is_shared:
        views = {r: [job.group_of(r, call.group) for call in calls] for r in shared}
        groups = {rank: list(filter(None, own)) for rank, own in views.items() if all(own)}
    else:
        shape = [len(group.ranks) for group in cycle.threads[0].process.groups]
        groups = {
            r: p.groups for r, p in job.ranks.items() if [len(g.ranks) for g in p.groups] == shape
        }
    sides = _first_difference(groups, by_group=is_shared)
    if len(sides) != 2:
        return None
    is_tie = len(sides[0]) == len(sides[1])
    odd = odd_by_habit([_model(job, side) for side in sides])
    if odd is None and (is_tie or not is_shared):
        return None
    if not is_shared and odd is not None and len(sides[odd]) > len(sides[1 - odd]):
        return None
    standing = {t: t.issued_from for meeting in graph.meetings for t in meeting.calls}
    members = [dict(_member(job, graph, *made) for made in side.items()) for side in sides]
    basis = basis if is_shared else max(basis, Basis.INFERRED)
    split = mismatch(members, basis, stray=odd if is_tie else None)
    put_back(split, standing, is_past=True)
    return split


def _first_difference(groups: dict[int, list[Group]], *, by_group: bool) -> list[dict[int, _Made]]:
    """Return the ranks by what they did where they first differ, after all that each has made."""
    common = [min(own.count or 0 for own in alike) for alike in zip(*groups.values(), strict=True)]
    later = {rank: _beyond(own, common) for rank, own in groups.items()}
    for index in range(max(map(len, later.values()), default=0)):
        sides: dict[Hashable, dict[int, _Made]] = defaultdict(dict)
        for rank, own in later.items():
            for group, operation in own[index : index + 1]:
                sides[by_group and group.key, step_of(operation)][rank] = group, operation
        if len(sides) > 1:
            return list(sides.values())
    return []


def _beyond(groups: Sequence[Group], counts: Sequence[int]) -> list[_Made]:
    made = {
        operation.place: (group, operation)
        for group, count in zip(groups, counts, strict=True)
        if (group.count or 0) > count
        for operation in group.collectives
        if operation.number > count
    }
    return [made[place] for place in sorted(made)]


def _model(job: Job, side: dict[int, _Made]) -> tuple[Process, Operation]:
    rank = max(side, key=lambda own: job.ranks[own].variables is not None)
    return job.ranks[rank], side[rank][1]


def _member(job: Job, graph: WaitGraph, rank: int, made: _Made) -> tuple[ThreadNode, Call]:
    thread = job.main(job.ranks[rank])
    meeting = graph.meeting_of(thread)
    return thread, standing_at(thread, meeting.calls[thread] if meeting else None, *made)
