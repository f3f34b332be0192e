"""An operation that, by the files of a dead job, every rank had issued."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence

from hangscope.analyzers import wording
from hangscope.analyzers.call import DEVICE
from hangscope.analyzers.cause import Cause
from hangscope.analyzers.graph import Meeting, WaitGraph
from hangscope.analyzers.job import Job
from hangscope.analyzers.thread import ThreadNode
from hangscope.model.capture import Operation
from hangscope.model.diagnosis import Confidence
from hangscope.plugins.collectives.disagreement import covering
from hangscope.plugins.collectives.missing import undecided
from hangscope.plugins.collectives.stalled import explain_full_meeting
from hangscope.plugins.collectives.tally import tally_of

_FURTHEST_AHEAD = 2  # a broadcast lets some ranks go on
_ADVICE = "see the end of its own log, for a CUDA error or for what it was computing"


def explain_recorded_meeting(meeting: Meeting, graph: WaitGraph) -> Cause | None:
    threads, call = list(meeting.calls), meeting.call
    job = threads[0].job
    if call.has_own_rules or not job.is_post_mortem:
        return None
    has_complained = job.has_logged("timeout", "gave up", "peer lost")
    own = {thread: op for thread in threads if (op := _operation(thread, meeting))}
    if own and all(tally_of(job, call.group).is_overtaken(op) for op in own.values()):
        is_awaited = any(graph.waiters.get(thread) for thread in threads)
        if not (is_awaited or has_complained):
            return None  # dumps are not all taken at one instant
        evidence = "its peers have finished the collective that its own record shows as pending"
        return _fell_behind(threads, "likely" if is_awaited else "possible", evidence)
    for odd, confidence, evidence in _oddities(own, meeting):
        if 0 < len(odd) <= len(own) / 2:
            return _fell_behind(odd, confidence, evidence)
    is_whole = len(threads) > 1 and not call.group.has_unknown_members
    if is_whole and (job.has_timed_out or not has_complained):
        cause = explain_full_meeting(meeting, graph)
        if cause and not (has_complained or own):
            is_telling = cause.culprits or call.operation == DEVICE  # a GPU is seldom awaited long
            cause.confidence, cause.status = "possible", "hang" if is_telling else "inconclusive"
        return cause
    is_wait = has_complained or (own and call.group.has_unknown_members)
    return undecided([meeting], [], job) if is_wait else None


def _operation(thread: ThreadNode, meeting: Meeting) -> Operation | None:
    call = meeting.calls[thread]
    pending = (op for op in call.group.collectives if not op.is_done)
    return next((op for op in pending if op.number == call.number), None)


def _oddities(
    own: dict[ThreadNode, Operation], meeting: Meeting
) -> list[tuple[list[ThreadNode], Confidence, str]]:
    """What sets some members apart, the most telling first."""
    counts = {thread: meeting.calls[thread].group.count or 0 for thread in own}
    highest = max(counts.values(), default=0)
    stale = [
        thread
        for thread in own
        if any(
            not op.is_done and tally_of(thread.job, group).is_overtaken(op)
            for group in thread.process.groups
            for op in group.collectives
        )
    ]
    return [
        (
            [thread for thread, op in own.items() if not op.has_started],
            "likely",
            "the others' GPUs have started the collective, and its own has not",
        ),
        (stale, "likely", "it has not finished an earlier collective, and its peers have"),
        (
            [a for a in own if counts[a] < highest and "dump" in a.process.origins],
            "possible",
            "the others went on to issue more collectives, and it did not",
        ),
    ]


def _fell_behind(threads: Sequence[ThreadNode], confidence: Confidence, evidence: str) -> Cause:
    return Cause(
        "rank-absent",
        confidence,
        threads,
        lambda culprits, _: f"{culprits} issued a collective, and did not get through it",
        evidence=[evidence],
        help=[_ADVICE],
    )


def explain_far_apart(job: Job, graph: WaitGraph) -> Iterator[Cause]:
    """No rank finishes collectives alone, so numbers far apart are not of one sequence."""
    timed_out: dict[Hashable, list[Meeting]] = defaultdict(list)
    for meeting in graph.meetings if job.is_post_mortem and not job.has_dumps else ():
        if meeting.call.number and meeting.call.operation:
            timed_out[meeting.call.group.key].append(meeting)
    for meetings in timed_out.values():
        ordered = sorted(meetings, key=lambda meeting: meeting.call.number or 0)
        first, last = ordered[0], ordered[-1]
        if (last.call.number or 0) - (first.call.number or 0) <= _FURTHEST_AHEAD:
            continue
        behind, ahead = (
            f"{wording.subject(list(m.calls))} in {m.call.label} #{m.call.number}"
            for m in (first, last)
        )
        cause = Cause(
            "collective-mismatch",
            "possible",
            [],
            lambda *_, both=f"{behind}, {ahead}": f"the ranks timed out far apart: {both}",
            evidence=["either they made different calls, or these numbers are of two groups"],
            help=["every rank of a group must make the same collectives, in the same order"],
            roots=meetings,
        )
        yield covering(cause, first, graph)
