"""Judging the tasks of schedulers other than asyncio, of whose waits only some are read."""

from __future__ import annotations

from collections.abc import Iterator

from hangscope.analyzers import idling, motion, releasers
from hangscope.analyzers.graph import Outside
from hangscope.analyzers.initial_state import is_served
from hangscope.analyzers.job import Job
from hangscope.analyzers.liveness import Basis
from hangscope.analyzers.node import Node, Wait
from hangscope.analyzers.thread import ThreadNode
from hangscope.frames import has_own_code
from hangscope.plugins.asyncio.suspensions import JOINING, SERVING, UNREAD

_REQUEST = Outside("a later request", "unknown")


def _is_foreign(task: ThreadNode) -> bool:
    return bool(task.record.task and task.record.task.scheduler)


def _advances(task: ThreadNode) -> bool:
    return task.shows_progress or is_served(task)


def _is_waiting(task: ThreadNode) -> bool:
    """Return whether a task needs something, as opposed to sleeping, serving or joining others."""
    is_resting = task.syscall in ("sleep", JOINING) or idling.is_serving(task)
    return task.syscall == UNREAD or not is_resting


def _idle_schedulers(job: Job) -> Iterator[tuple[ThreadNode, list[ThreadNode]]]:
    """Yield each thread that does no work of its own in such a scheduler, with its tasks."""
    threads = (task.loop_thread for task in job.threads_with("task") if _is_foreign(task))
    for thread in filter(None, dict.fromkeys(threads)):
        samples = thread.samples
        is_busy = not samples or motion.is_busy(samples) or motion.moves_data(samples)
        is_in_task = thread.syscall not in ("epoll_wait", None) and has_own_code(thread.frames)
        if not (is_in_task or is_busy or is_served(thread)):
            yield thread, list(filter(_is_foreign, thread.tasks))


def scheduler_waits(job: Job) -> dict[Node, Wait]:
    """Return each idle scheduler's wait for its tasks. Which is the main one is not known.

    While some task needs something, one that only sleeps does not make up for that.
    """
    waits: dict[Node, Wait] = {}
    for thread, tasks in _idle_schedulers(job):
        active = [task for task in tasks if _is_waiting(task) or _advances(task)]
        on = active or [task for task in tasks if task.syscall != JOINING]
        if on and not thread.record.awaits and (active or not idling.is_serving(thread)):
            waits[thread] = Wait(
                on, "its tasks", basis=Basis.INFERRED, needs_all=False, is_demanding=bool(active)
            )
    return waits


def waiting_tasks(job: Job) -> list[ThreadNode]:
    """Return the tasks that need something, in the schedulers in which no task advances."""
    still = (tasks for _, tasks in _idle_schedulers(job) if not any(map(_advances, tasks)))
    return [task for tasks in still for task in tasks if _is_waiting(task)]


def joining_wait(task: ThreadNode) -> Wait | None:
    if not (task.loop_thread and task.syscall == JOINING):
        return None
    others = (other for other in task.loop_thread.tasks if other.syscall != JOINING)
    return releasers.any_of(others, Basis.GUESSED, "other tasks")


def request_wait(task: ThreadNode) -> Wait | None:
    """Guess that a server's task waits for the next request, as an idle consumer does."""
    if not (task.syscall == UNREAD and task.loop_thread and idling.is_serving(task.loop_thread)):
        return None
    return releasers.any_of([_REQUEST], Basis.GUESSED, activity(task) or "")


def accepts(task: ThreadNode) -> bool:
    return _is_foreign(task) and task.syscall == SERVING


def activity(task: ThreadNode) -> str | None:
    if task.syscall != UNREAD or task.motion.is_work:
        return None
    call = task.stack.library
    return f"suspended in {call[0].function}" if call and task.user_frames else "suspended"
