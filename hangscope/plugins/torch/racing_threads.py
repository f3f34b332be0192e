"""Two threads of a rank in collectives of one group, whose order differs from rank to rank."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice

from hangscope.analyzers import wording
from hangscope.analyzers.calls import Call, held_call
from hangscope.analyzers.graph import Meeting, WaitGraph
from hangscope.analyzers.job import Job
from hangscope.analyzers.label import Label
from hangscope.analyzers.liveness import Basis, State
from hangscope.analyzers.obstacle import Obstacle, Weight
from hangscope.analyzers.thread import ThreadNode
from hangscope.plugins.collectives.disagreement import by_group, waits_of_group
from hangscope.plugins.frameworks import stacks
from hangscope.plugins.torch.calls import distributed_calls


def racing_threads(job: Job, graph: WaitGraph) -> Iterator[Obstacle]:
    """Yield an obstacle for each group whose collectives a rank makes from two threads at once."""
    for meetings in by_group(job, graph).values():
        found = (_racing(meeting, graph) for meeting in meetings)
        yield from islice(filter(None, found), 1)


def _racing(meeting: Meeting, graph: WaitGraph) -> Obstacle | None:
    """Return an obstacle if a member of `meeting` has a second thread in the group's collectives.

    All members must be in the group's collectives; otherwise both threads just wait for the absent.
    """
    group = meeting.call.group
    rivals = {
        thread: other
        for thread, call in meeting.calls.items()
        for other in thread.job.python_threads(thread.process)
        if other is not thread
        and other.stack.shows(distributed_calls)
        and other.record.rank is None
        if (theirs := held_call(other)) and theirs.group.key == group.key
        if _is_plain_collective(thread, call) and _is_plain_collective(other, theirs)
    }
    if not rivals or meeting.is_transferring:
        return None
    present = {a.rank for m in graph.meetings if m.call.group.key == group.key for a in m.calls}
    if any(rank not in present for rank in group.ranks):
        return None
    rival = next(iter(rivals.values()))
    call, known = held_call(rival), stacks.collective_in(rival.frames)
    assert call
    advice = "give that thread a group of its own, from `dist.new_group()`"
    if known and known[0].hint:
        advice = f"every rank must call {known[1]}; {known[0].hint}"
    label = Label(
        "collective-mismatch",
        lambda who, _: f"{who.has} two threads in collectives of one group, in no fixed order",
        evidence=[f"{wording.subject([rival])} is in {call.label} ({call.group_name})"],
        help=[advice],
    )
    held = waits_of_group(meeting, graph)
    return Obstacle(
        State.STUCK, Basis.INFERRED, label, list(rivals), holds_up=held, weight=Weight.SETUP
    )


def _is_plain_collective(thread: ThreadNode, call: Call) -> bool:
    is_collective = not (call.is_point_to_point or call.is_rendezvous)
    return is_collective and call.is_group_known and bool(thread.stack.shows(distributed_calls))
