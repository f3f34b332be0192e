"""Two threads of a rank in collectives of one group, whose order differs from rank to rank."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import islice

from hangscope.analyzers.calls import Call, held_call
from hangscope.analyzers.graph import Meeting, WaitGraph
from hangscope.analyzers.job import Job
from hangscope.analyzers.label import Label
from hangscope.analyzers.liveness import Basis, State
from hangscope.analyzers.obstacle import Obstacle, Weight
from hangscope.analyzers.thread import ThreadNode
from hangscope.frames import user_frames
from hangscope.model.capture import Operation
from hangscope.plugins.collectives.disagreement import by_group, waits_of_group
from hangscope.plugins.collectives.sequences import Sequences, signature
from hangscope.plugins.frameworks import stacks
from hangscope.plugins.torch.calls import distributed_calls

_NEAREST = 3  # operations before the one that is stuck


def racing_threads(job: Job, graph: WaitGraph) -> Iterator[Obstacle]:
    """Yield an obstacle for each group whose collectives a rank makes from two threads at once."""
    for meetings in by_group(job, graph).values():
        present = {thread.rank for meeting in meetings for thread in meeting.calls}
        is_whole = all(rank in present for rank in meetings[0].call.group.ranks)
        found = (_racing(meeting, graph, is_whole=is_whole) for meeting in meetings)
        yield from islice(filter(None, found), 1)


def _racing(meeting: Meeting, graph: WaitGraph, *, is_whole: bool) -> Obstacle | None:
    """Return an obstacle if the group's collectives come from two threads of a member.

    Unless all members wait, or their records conflict, both threads may just wait for the absent.
    """
    rivals, strayed = _rivals(meeting) if is_whole else {}, _out_of_turn(meeting)
    conflicts = any(signature(ours) != signature(theirs) for ours, theirs in strayed.values())
    if not (conflicts or (is_whole and (rivals or strayed) and not meeting.is_transferring)):
        return None
    first = min(strayed or rivals, key=lambda t: t in strayed and strayed[t][0] is strayed[t][1])
    advice = "give one of those threads a group of its own, from `dist.new_group()`"
    threads = first.job.python_threads(first.process)
    known = (stacks.collective_in(thread.frames) for thread in threads if not thread.is_main)
    if found := next((own for own in known if own and own[0].hint), None):
        advice = f"every rank must call {found[1]}; {found[0].hint}"
    if strayed:
        ours, theirs = (_issuer(first, operation) for operation in strayed[first])
        evidence = [f"on rank {first.rank}, {ours} came first; on the others, {theirs}"]
    else:
        calls = ((thread, held_call(thread)) for thread in (first, rivals[first]))
        evidence = [
            f"thread {thread.record.name} of rank {thread.rank} is in {call.label} "
            f"({call.group_name}) at {thread.location}"
            for thread, call in calls
            if call
        ]
    label = Label(
        "collective-mismatch",
        lambda who, _: f"{who.has} two threads in collectives of one group, in no fixed order",
        evidence=evidence,
        help=[advice],
        is_explained=True,
    )
    held, blamed = waits_of_group(meeting, graph), list(strayed or rivals)
    return Obstacle(State.STUCK, Basis.INFERRED, label, blamed, holds_up=held, weight=Weight.SETUP)


def _rivals(meeting: Meeting) -> dict[ThreadNode, ThreadNode]:
    """Map each member to another thread of its rank that is in a collective of the same group."""
    return {
        thread: other
        for thread, call in meeting.calls.items()
        for other in thread.job.python_threads(thread.process)
        if other is not thread
        and other.stack.shows(distributed_calls)
        and other.record.rank is None
        if (theirs := held_call(other)) and theirs.group.key == call.group.key
        if _is_plain_collective(thread, call) and _is_plain_collective(other, theirs)
    }


def _out_of_turn(meeting: Meeting) -> dict[ThreadNode, Sequence[Operation]]:
    """Return the ranks whose threads took turns otherwise than most, with both operations."""
    job, call = meeting.first.job, meeting.call
    if not (call.number and len({op.thread for op in call.group.operations}) > 1):
        return {}
    record = Sequences(job, call.group)
    for number in range(call.number - _NEAREST, call.number + 1):
        *odd, usual = sorted(record.by_step(number), key=len) or [{}]
        theirs = next(iter(usual.values()), None)
        is_tie = bool(odd) and len(odd[-1]) == len(usual)
        if theirs and any(op.thread != theirs.thread for side in odd for op in side.values()):
            sides = (*odd, usual) if is_tie else odd
            return {
                job.main(job.ranks[r]): (op, theirs) for side in sides for r, op in side.items()
            }
    return {}


def _issuer(member: ThreadNode, operation: Operation) -> str:
    """Name an operation with its thread, as in `all_reduce of thread saver (train.py:9)`."""
    threads = member.job.python_threads(member.process)
    running = (t for t in threads if operation.thread in (frame.function for frame in t.frames))
    name = next((t.record.name.partition(" (")[0] for t in running), operation.thread)
    who = f"thread {name}" if operation.thread else "the main thread"
    where = [f" ({member.locate(frame)})" for frame in user_frames(operation.frames)[-1:]]
    return f"{operation.name} of {who}{''.join(where)}"


def _is_plain_collective(thread: ThreadNode, call: Call) -> bool:
    is_collective = not (call.is_point_to_point or call.is_rendezvous)
    return is_collective and call.is_group_known and bool(thread.stack.shows(distributed_calls))
