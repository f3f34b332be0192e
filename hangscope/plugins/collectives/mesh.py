"""Ranks that took another way through the code, as the rest of a device mesh shows.

On a mesh nearly every mistake ends as a cycle across groups, most of whose members are victims,
or as a tie within one small group. The ranks of the other groups show which way is the usual one.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import permutations

from hangscope.analyzers import alignment, control_flow, wording
from hangscope.analyzers.calls import Call
from hangscope.analyzers.graph import WaitGraph
from hangscope.analyzers.label import Label
from hangscope.analyzers.liveness import Basis
from hangscope.analyzers.thread import ThreadNode
from hangscope.model.diagnosis import Location
from hangscope.plugins.collectives.mismatch import (
    Divergence,
    Side,
    divergence,
    take_alike,
    uneven_work,
)

_MOST_PLACES = 8  # they are compared in pairs


def across_groups(cycle: Side, graph: WaitGraph, basis: Basis) -> Divergence | None:
    """Return the divergence behind a cycle that runs through several groups, if one shows."""
    return _uneven(_places(cycle), graph, basis) or _lone_call(cycle, graph, basis)


def settle_tie(found: Divergence, graph: WaitGraph) -> None:
    """Break a tie by blaming the side under an `if`, where other groups show its call is extra.

    They do if their ranks got past the other side's call without making any more.
    """
    tied = [suspect for suspect in found.suspects if isinstance(suspect, ThreadNode)]
    if not (found.is_tie and tied):
        return
    waiting = _waiting(tied[0], graph)
    if any(thread not in waiting for thread in tied):
        return
    if (guard := only_condition({thread: waiting[thread] for thread in tied})) is None:
        return
    place = alignment.path(guard[0])
    other = next(thread for thread in tied if alignment.path(thread) != place)
    call, usual = waiting[other], alignment.path(other)
    witnesses = [
        thread
        for thread, own in waiting.items()
        if alignment.path(thread) == usual and own.number and thread.rank not in call.group.ranks
        if (issued := _issued_on_its_own(other, thread, own)) is not None and issued < own.number
    ]
    if {_issued_on_its_own(thread, other, call) for thread in witnesses} == {call.number or 0}:
        found.settle(
            [thread for thread in tied if alignment.path(thread) == place],
            f"{wording.subject(witnesses)} went on without it too, in other groups",
        )


def only_condition(cycle: Side) -> tuple[ThreadNode, Location] | None:
    """Return a member and its `if`, where just one place in the cycle is under an `if` of
    its own.
    """
    pairs = list(permutations(_places(cycle), 2))
    guards = {pair: found for pair in pairs if (found := control_flow.own_condition(*pair))}
    guarded = {thread for thread, _ in guards}
    if len(guarded) != 1 or any(pair not in guards for pair in pairs if pair[0] in guarded):
        return None
    (thread, _), condition = next(iter(guards.items()))
    return thread, condition


def _places(cycle: Side) -> list[ThreadNode]:
    """One member for each place in the user's code."""
    places = [group[0] for group in alignment.by_path(list(cycle))]
    is_comparable = len(places) <= _MOST_PLACES and all(thread.user_frames for thread in places)
    return places if is_comparable else []


def _waiting(thread: ThreadNode, graph: WaitGraph) -> Side:
    """All ranks of the job that wait for others, in the cycle or behind it."""
    return thread.job.remembered(
        ("waiting", graph),
        lambda: {a: call for m in graph.meetings for a, call in m.calls.items() if a.is_main},
    )


def _uneven(places: Sequence[ThreadNode], graph: WaitGraph, basis: Basis) -> Divergence | None:
    left = {
        pair: loop for pair in permutations(places, 2) if (loop := control_flow.loop_left(*pair))
    }
    if not left or any(pair[::-1] in left for pair in left):
        return None
    (inside, outside), loop = next(iter(left.items()))
    everywhere = inside.job.remembered(
        ("places", graph), lambda: alignment.by_path(list(_waiting(inside, graph)))
    )
    looping = [
        a for group in everywhere if control_flow.loop_left(group[0], outside) for a in group
    ]
    done = [a for group in everywhere if control_flow.loop_left(inside, group[0]) for a in group]
    if not (looping and done):
        return None
    culprits = looping + done if len(looping) == len(done) else min(looping, done, key=len)
    return divergence(basis, uneven_work(looping, done, loop), culprits)


def _lone_call(cycle: Side, graph: WaitGraph, basis: Basis) -> Divergence | None:
    """Decide whether some ranks made an extra call, or the others skipped it.

    Ranks that stand exactly where those others do show which is usual, by how many calls they have
    made on their corresponding group.
    """
    if (found := only_condition(cycle)) is None:
        return None
    guarded, condition = found
    call, place = cycle[guarded], alignment.path(guarded)
    others = [a for a in cycle if alignment.path(a) != place and (a.rank or 0) in call.group.ranks]
    if call.is_point_to_point or not (call.number and call.is_group_known and others):
        return None
    waiting = _waiting(guarded, graph)
    positions = {_position(thread, cycle[thread]) for thread in others}
    callers = [thread for thread in waiting if alignment.path(thread) == place]
    counts = {
        thread: _issued_on_its_own(thread, guarded, call)
        for thread, own in waiting.items()
        if _position(thread, own) in positions
    }
    without = [thread for thread, count in counts.items() if count == call.number - 1]
    made_it = len(callers) + sum(count == call.number for count in counts.values())
    if not without or len(without) == made_it:
        return None
    is_extra, peers = made_it < len(without), wording.subject(without)
    if is_extra:
        summary = f"{wording.subject(callers).is_} in {call.label}, and {peers} went on without it"
    else:
        summary = f"{peers} went on without {call.label}, in which {wording.subject(callers).waits}"
    culprits = callers if is_extra else without
    advice = take_alike(condition, call)
    return divergence(basis, Label("collective-mismatch", summary, [advice]), culprits)


def _position(thread: ThreadNode, call: Call) -> object:
    return alignment.path(thread), call.operation, call.number


def _issued_on_its_own(thread: ThreadNode, caller: ThreadNode, call: Call) -> int | None:
    """Return how many collectives a rank issued on the call's group, or its corresponding one.

    A mesh makes every rank's groups in the same order.
    """
    if own := thread.job.group_of(thread.rank or 0, call.group):
        return own.count
    for theirs, ours in zip(caller.process.groups, thread.process.groups, strict=False):
        if theirs.key == call.group.key and len(ours.ranks) == len(theirs.ranks):
            return ours.count
    return None
