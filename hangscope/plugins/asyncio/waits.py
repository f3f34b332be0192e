"""What tasks wait for besides what threads do: each other, and the thread that runs their loop."""

from __future__ import annotations

from collections.abc import Iterator

from hangscope.analyzers import idling, motion, releasers
from hangscope.analyzers.initial_state import LONGEST_NAP
from hangscope.analyzers.job import Job
from hangscope.analyzers.liveness import Basis, Kind
from hangscope.analyzers.node import Node, Wait
from hangscope.analyzers.thread import ThreadNode


def loop_wait(task: ThreadNode) -> Wait | None:
    """Return a task's wait for its loop's thread, if the task is ready or the loop is held up."""
    if (thread := task.loop_thread) is None:
        return None
    # One that has run lately was only caught between two of its turns.
    is_ready = task.syscall is None and not motion.keeps_waking(task.samples)
    return (
        Wait([thread], "its event loop", kind=Kind.LOOP)
        if is_ready or idling.holds_up_its_loop(thread)
        else None
    )


def _awaited(thread: ThreadNode) -> list[ThreadNode]:
    found = (thread.job.thread(thread.process, tid) for tid in dict.fromkeys(thread.record.awaits))
    return [other for other in found if other and other is not thread]


def result_wait(task: ThreadNode) -> Wait | None:
    if not task.record.task or not (awaited := _awaited(task)):
        return None
    return Wait(
        awaited,
        "a thread's result"
        if not awaited[0].record.task
        else "another task"
        if len(awaited) == 1
        else "other tasks",
        needs_all=not task.record.awaits_any,
        is_timed=task.wakes_in is not None,
        is_demanding=False,
    )


def relayed_wait(task: ThreadNode) -> Wait | None:
    """Infer that a task waits for the tasks that relay another process's output to it.

    A front end's request waits like this for what its engine sends.
    """
    if not (task.record.task and task.record.handoff) or releasers.named_releasers(task):
        return None
    relays = [o for o in task.siblings if o.record.task and o.record.awaits_channel]
    is_hidden = any(not o.record.is_reach_known for o in task.siblings if o.record.task)
    return (
        releasers.any_of(relays, Basis.INFERRED, "output from another process")
        if is_hidden
        else None
    )


def _is_parked(main: ThreadNode) -> bool:
    """Return whether a main task has started the program's work and only keeps the loop running."""
    text = idling.line_text(main)
    is_for_ever = idling.has_purpose(main, "park") or "Future()" in text or "_future()" in text
    is_for_ever |= main.syscall == "sleep" and (
        idling.only_stays_alive(main) or (main.wakes_in or 0) > LONGEST_NAP
    )
    is_until_signal = main.record.handoff is not None and main.record.handoff.kind in (
        "event",
        "future",
    )
    is_until_signal &= main.process.handles_termination and not releasers.named_releasers(main)
    return is_for_ever or (is_until_signal and not main.awaits_future)


def _serves(task: ThreadNode) -> bool:
    found = [task]
    for other in found:
        found += (awaited for awaited in _awaited(other) if awaited not in found)
    return any(map(idling.is_serving, found))


def _loops(job: Job) -> Iterator[tuple[ThreadNode, list[ThreadNode]]]:
    """Yield each loop's thread with its main tasks, unless the loop runs only to serve."""
    for process in job.capture.processes:
        for thread in job.threads(process) if process.threads and process.threads[-1].task else ():
            mains = [] if thread.record.task else _awaited(thread)
            if (
                mains
                and not any(map(_serves, mains))
                and not (process.listening and all(map(_is_parked, mains)))
            ):
                yield thread, mains


def unread_tasks(job: Job) -> list[ThreadNode]:
    """Return the stand-ins for tasks that were not read, unless their loop is seen to advance."""
    unread = (task for task in job.threads_with("task") if not task.record.stacks)
    return [task for task in unread if not _has_advanced(task.loop_thread)]


def _has_advanced(thread: ThreadNode | None) -> bool:
    return thread is not None and any(each.shows_progress for each in (thread, *thread.tasks))


def loop_waits(job: Job) -> dict[Node, Wait]:
    """Return each loop thread's wait for its main tasks, or for the others if those are parked.

    A busy thread waits too, since the work of other tasks does not advance the main one.
    """
    waits: dict[Node, Wait] = {}
    for thread, mains in _loops(job):
        others = [t for t in thread.tasks if t not in mains and t.user_frames and t.is_alive]
        if all(map(_is_parked, mains)) and others:
            waits[thread] = Wait(
                others, "its tasks", basis=Basis.INFERRED, needs_all=False, is_demanding=False
            )
        else:
            waits[thread] = Wait(mains, "its main task", is_demanding=False)
    return waits
