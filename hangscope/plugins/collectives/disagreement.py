"""Ranks whose Flight Recorder logs disagree on the collective in which a group is stuck."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace

from hangscope.analyzers import wording
from hangscope.analyzers.calls import ROOTED, Call
from hangscope.analyzers.graph import Meeting, WaitGraph
from hangscope.analyzers.job import Job
from hangscope.analyzers.label import Label
from hangscope.analyzers.liveness import Basis
from hangscope.analyzers.node import Node
from hangscope.analyzers.thread import ThreadNode
from hangscope.frames import user_frames
from hangscope.model.capture import Operation
from hangscope.plugins.collectives.mismatch import Divergence, Side, divergence, first_of, mismatch
from hangscope.plugins.collectives.sequences import Sequences, inputs
from hangscope.plugins.collectives.tally import unfinished

GroupKey = Hashable
_MOST_TRIED = 3


def waits_of_group(meeting: Meeting, graph: WaitGraph) -> list[Node]:
    """Return the meetings of its group, and the ends for which they wait.

    Where ranks are known to disagree, all that follows from it. A rank's own error does not.
    """
    meetings = by_group(meeting.first.job, graph)[meeting.call.group.key]
    ends = (t for other in meetings for t in graph.targets(other) if not graph.targets(t))
    return [*meetings, *dict.fromkeys(end for end in ends if not _has_crashed(end))]


def by_group(job: Job, graph: WaitGraph) -> dict[GroupKey, list[Meeting]]:
    def work_out() -> dict[GroupKey, list[Meeting]]:
        groups: dict[GroupKey, list[Meeting]] = defaultdict(list)
        for meeting in graph.meetings:
            groups[meeting.call.group.key].append(meeting)
        return groups

    return job.remembered(("meetings", graph), work_out)


def _has_crashed(node: Node) -> bool:
    return isinstance(node, ThreadNode) and node.is_recorded and node.process.crash is not None


def on_record(meetings: Sequence[Meeting]) -> Divergence | None:
    """Return where one group's records differ. They show ranks that have gone on, or ended, too."""
    stuck = [m for m in meetings if m.call.number and m.call.group.operations]
    found = _first_difference(stuck) if stuck else None
    return found or next(filter(None, map(_unequal_transfer, meetings)), None)


def _first_difference(meetings: Sequence[Meeting]) -> Divergence | None:
    record = Sequences(meetings[0].first.job, meetings[0].call.group)
    held = {thread.rank: (thread, call) for m in meetings for thread, call in m.calls.items()}
    numbers = sorted({meeting.call.number or 0 for meeting in meetings})[:_MOST_TRIED]
    # A broadcast lets some ranks go on to the next collective, where they then wait.
    names = {op.name for op in record.at(numbers[0] - 1).values()}
    tried = [numbers[0] - 1] * bool(len(names) > 1 and names & ROOTED.keys()) + numbers
    found = next((number for number in tried if len(record.alike(number)) > 1), None)
    parted = record.where_steps_part(found or numbers[0])
    if (number := parted or found) is None:
        return _unbalanced(record, meetings[0])
    groups = record.alike(number, by_path=parted is not None)
    standing = {thread: thread.issued_from for thread, _ in held.values()}
    sides = [dict(_member(record, rank, number, held) for rank in ranks) for ranks in groups]
    odd = record.odd_one_of_two(groups, number)
    split = mismatch(sides, Basis.READ if found else Basis.INFERRED, stray=odd)
    label = split.label
    if number < (stuck_at := found or numbers[0]):
        label.evidence.append(f"they part at #{number}, which went unnoticed until #{stuck_at}")
    if label.code == "collective-mismatch" and len(groups) == 2:
        _name_the_step(split, record, groups, sides, number)
    places = {t.location for t in split.suspects if isinstance(t, ThreadNode)}
    if parted and len(places) == 1:
        label.location = places.pop()  # while the chain shows where all have got to since
        for thread, frames in standing.items():
            thread.stand_at(frames)
    return split


def _member(
    record: Sequences, rank: int, number: int, held: Mapping[int | None, tuple[ThreadNode, Call]]
) -> tuple[ThreadNode, Call]:
    job, logged = record.job, record.at(number)[rank]
    thread, call = held.get(rank) or (job.main(job.ranks[rank]), None)
    if call is None or call.number != number:
        group = job.group_of(rank, record.group) or record.group
        call = Call(logged.name, logged.name, group, number=number)
        if group.is_queued and group.is_recorded:
            thread.stand_at(user_frames(logged.frames))
    return thread, replace(call, inputs=inputs(logged))


def _name_the_step(
    split: Divergence, record: Sequences, groups: list[list[int]], sides: list[Side], number: int
) -> None:
    """Add to the label which step the odd ranks skipped or added, if their records show one."""
    blamed = [index for index, side in enumerate(sides) if first_of(side)[0] in split.suspects]
    if len(blamed) != 1:
        return
    odd, usual = groups[blamed[0]][0], groups[1 - blamed[0]][0]
    (_, odd_call), (_, usual_call) = first_of(sides[blamed[0]]), first_of(sides[1 - blamed[0]])
    ours, theirs = record.at(number)[odd], record.at(number)[usual]
    if ours.path == theirs.path or not record.group.is_queued:
        return
    who = wording.subject(list(sides[blamed[0]]))
    if record.makes(usual, ours):
        step = f"{usual_call.label} of {usual_call.inputs}" if theirs.sizes else usual_call.label
        split.label.evidence.insert(
            0, f"{who.has} skipped the others' {step}, and gone on to a later step"
        )
        split.label.help = [
            "no rank may skip a collective alone, as after an exception or a `continue`: "
            "agree on skipping with an all_reduce of a flag"
        ]
    elif record.makes(odd, theirs):
        split.label.evidence.insert(
            0, f"this {odd_call.label} is an extra one, which the others never make"
        )


def _unequal_transfer(meeting: Meeting) -> Divergence | None:
    """Find a send and its receive whose sizes or types differ. The smaller may have finished."""
    if not meeting.call.is_point_to_point:
        return None
    transfers = {t: (call, op) for t, call in meeting.calls.items() if (op := _transfer(call))}
    if len(meeting.calls) == 1 and transfers:
        transfers |= _counterpart(meeting.first, *transfers[meeting.first])
    if any(op.dtypes == [""] for _, op in transfers.values()):
        return None
    sizes = {(sum(map(math.prod, op.sizes)), *op.dtypes) for _, op in transfers.values()}
    sides: list[Side] = [
        {thread: replace(call, label=f"{call.label} of {inputs(op)}")}
        for thread, (call, op) in transfers.items()
    ]
    if len(sizes) < 2:
        return None
    for thread, (_, op) in transfers.items():
        if op.is_done:
            thread.stand_at(user_frames(op.frames))
    split = mismatch(sides, Basis.INFERRED)
    split.label.help = [
        "receive into a tensor of the size and dtype that is sent, or send the shape first"
    ]
    return split


def _transfer(call: Call) -> Operation | None:
    own = (op for op in unfinished(call.group) if op.name == call.operation and op.sizes)
    return next((op for op in own if call.group.global_rank(op.peer or 0) == call.peer), None)


def _counterpart(
    thread: ThreadNode, call: Call, own: Operation
) -> dict[ThreadNode, tuple[Call, Operation]]:
    """Find the peer's end of a transfer. Only in a group of two do both have the same number."""
    job, peer = thread.job, call.peer
    if peer is None or len(call.group.ranks) != 2 or not (view := job.group_of(peer, call.group)):
        return {}
    theirs = [op for op in view.operations if op.transfer == own.transfer > 0 and op.sizes]
    if len(theirs) != 1 or {theirs[0].name, own.name} != {"send", "recv"}:
        return {}
    name = theirs[0].name
    return {job.main(job.ranks[peer]): (Call(name, name, view, peer=thread.rank), theirs[0])}


def _unbalanced(record: Sequences, meeting: Meeting) -> Divergence | None:
    """Find an all_to_all in which the ranks send more or fewer elements than they expect."""
    made = record.at(meeting.call.number or 0).values()
    if len(made) < len(record.group.ranks) or not all(op.name == "all_to_all" for op in made):
        return None
    sent = sum(math.prod(size) for op in made for size in op.sizes)
    expected = sum(op.results for op in made)
    if not expected or sent == expected:
        return None
    label = Label(
        "collective-mismatch",
        lambda _, who: f"{who} send {sent} elements in all_to_all, and expect {expected}",
        help=["exchange the split sizes first, and make each rank's output from what it is told"],
    )
    return divergence(Basis.INFERRED, label, [])
