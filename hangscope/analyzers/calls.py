"""The operation between ranks in which a thread is held up."""

from __future__ import annotations

from hangscope.analyzers import motion
from hangscope.analyzers.call import Call
from hangscope.analyzers.motion import Motion
from hangscope.analyzers.rules import best_answer, by_level
from hangscope.analyzers.thread import ThreadNode


def held_call(thread: ThreadNode) -> Call | None:
    """The call that a thread was in throughout its samples, without getting anywhere."""
    if not (thread.frames or thread.is_recorded) or not thread.is_alive:
        return None
    if thread.motion in (Motion.ADVANCING, Motion.UNKNOWN):
        return None
    if (call := current_call(thread)) is None or thread.motion is Motion.BLOCKED:
        return call
    if motion.has_moved(thread.samples) and not call.is_rendezvous:
        return None
    # One that woke from a sleeping wait has gone round its loop, unless the count says otherwise.
    is_counted = call.number is not None and thread.motion is Motion.POLLING
    return call if is_counted or not call.sleeps_until_done else None


def current_call(thread: ThreadNode) -> Call | None:
    """The call that a thread was in at its last sample."""
    job, role = thread.job, thread.process.role
    if thread.is_recorded:
        is_peer = thread.is_main and role == ("rank" if job.ranks else "main")
    else:
        is_peer = role == "rank" and len(job.world) > 1 and bool(thread.frames)
    if not is_peer:
        return None
    return best_answer(job.remembered(Call, lambda: by_level(job.rules.calls)), str, thread)
