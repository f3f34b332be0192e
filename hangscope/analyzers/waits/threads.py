"""A thread that waits for another thread of its process."""

from __future__ import annotations

from hangscope import frames as known
from hangscope.analyzers.calls import held_call
from hangscope.analyzers.graph import Wait
from hangscope.analyzers.job import Actor

_FUTURE_RESULT = known.FramePattern("concurrent/futures/_base.py", "result", "wait", "as_completed")
_EXECUTOR_TASK = known.FramePattern("concurrent/futures/thread.py", "run")


def thread_wait(actor: Actor) -> Wait | None:
    if joining := known.THREAD_JOIN.find(known.blocking_frames(actor.frames)):
        joined = [other for other in actor.siblings if other.thread.tid == joining.integer("tid")]
        if joined:
            return Wait(joined, "the end of a thread")
    if actor.is_in(_FUTURE_RESULT):
        tasks = [other for other in actor.siblings if _EXECUTOR_TASK.find(other.frames)]
        if tasks:
            return Wait(tasks, "a future's result", is_certain=len(tasks) == 1)
    return _unnamed_wait(actor)


def _unnamed_wait(actor: Actor) -> Wait | None:
    """An event, queue or flag does not say who will set it; whoever is at work may."""
    if actor.innermost_loop and actor.innermost_loop[1].endless and actor.syscall == "sleep":
        return None
    is_polling = actor.innermost_loop is not None and actor.innermost_loop[1].kind == "while"
    if actor.syscall not in ("futex", "poll", "read") and not is_polling:
        return None
    others = [*actor.siblings, *map(actor.job.main, actor.job.descendants(actor.process))]
    working = [other for other in others if other.motion.is_work]
    if actor.is_main and not working:
        # A thread that listens with recv may do so for good; one in a collective is needed.
        calls = ((other, held_call(other)) for other in actor.siblings)
        working = [other for other, call in calls if call and not call.is_point_to_point]
    return Wait(working, "work in the background", is_certain=False) if working else None
