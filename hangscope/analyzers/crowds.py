"""Letting a few threads stand for a crowd, so that asking about others takes linear time.

Rules ask of each thread whether another could end its wait. Among thousands that stand alike, the
answer of three is the answer of all. A rule that wants one certain thread looks it up in the Job.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Hashable, Sequence

from hangscope.analyzers.thread import ThreadNode
from hangscope.model.capture import Thread

_CROWDED, _OF_A_KIND = 64, 3


def representatives(threads: Sequence[ThreadNode]) -> list[ThreadNode]:
    """Return up to three of each kind of a process's threads, in order, or all if they are few."""
    if len(threads) <= _CROWDED:
        return list(threads)
    records = [thread.record for thread in threads]
    served = {key for t in records for key in _of_others(t, *t.may_release, *t.serves, *t.runs)}
    served |= {hold.key for record in records for hold in record.holds}
    counts: Counter[Hashable] = Counter()
    chosen = []
    for thread in threads:
        counts[kind := _kind(thread, served)] += 1
        if counts[kind] <= _OF_A_KIND:
            chosen.append(thread)
    return chosen


def _kind(thread: ThreadNode, served: Collection[str]) -> Hashable:
    """Return a key that is equal for threads which rules need not tell apart.

    It leaves out what is unique to a thread, such as its own event.
    """
    record, awaited = thread.record, thread.record.handoff or thread.record.lock
    return (
        (thread.is_main, thread.rank, thread.motion, thread.is_alive, thread.has_counted),
        tuple(frame.position for frame in thread.frames) or record.name.rstrip("0123456789"),
        tuple(frame.symbol for frame in record.native),
        (thread.syscall, thread.wakes_in is None, thread.is_due),
        any(sample.holds_gil for sample in thread.samples),
        awaited and (awaited.kind, awaited.key in served),
        (_of_others(record, *record.may_release), _of_others(record, *record.serves)),
        (*record.queued, *record.mentions, *record.pipes.items()),
        (record.is_reach_known, record.is_request, record.is_daemon, record.awaits_channel),
        (tuple(d.kind for d in record.descriptors), record.task and record.task.loop),
    )


def _of_others(record: Thread, *keys: str) -> tuple[str, ...]:
    own = record.handoff or record.lock
    return tuple(key for key in keys if not own or key != own.key)
