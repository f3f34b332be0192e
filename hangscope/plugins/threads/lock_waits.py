"""A thread that wants a lock waits for whoever holds it."""

from __future__ import annotations

from hangscope.analyzers.initial_state import is_on_its_way
from hangscope.analyzers.liveness import Basis, Kind
from hangscope.analyzers.motion import Motion
from hangscope.analyzers.node import Wait
from hangscope.analyzers.releasers import named_releasers
from hangscope.analyzers.thread import ThreadNode
from hangscope.frames import own_start
from hangscope.model.capture import Hold, Lock, Thread
from hangscope.model.diagnosis import Location


def wanted_lock(thread: ThreadNode) -> Lock | None:
    # A thread that woke from an untimed wait has seen the lock released, so it is only contended.
    is_retrying = thread.motion is Motion.POLLING and thread.wakes_in is not None
    is_waiting = thread.is_alive and (thread.motion is Motion.BLOCKED or is_retrying)
    return thread.record.lock if is_waiting else None


def lock_name(lock: Lock) -> str:
    if lock.kind == "import lock":
        return f"the import lock of {lock.name}"
    if "." in lock.kind:  # the type of an extension's object
        return f"the lock of a {lock.kind.removeprefix('native ')}"
    if lock.name == "logging":
        return "logging's lock"
    return f"`{lock.name}`" if lock.name else f"{'an' if lock.kind[0] in 'Ra' else 'a'} {lock.kind}"


def hold_of(thread: ThreadNode, lock: Lock) -> Hold | None:
    """Return the thread's surest hold on `lock`, or None.

    Frames from before a fork do not count: they hold the parent's locks, not this process's.
    """
    holds = (
        h for h in thread.record.holds if h.key == lock.key and h.frame >= own_start(thread.frames)
    )
    present = (hold for hold in holds if hold.frame < len(thread.frames))
    return min(present, key=lambda hold: hold.is_inferred, default=None)


def taken_at(thread: ThreadNode, hold: Hold) -> Location:
    """Return the user's line that took the lock, or that called the library which took it."""
    if hold.file:
        return Location(hold.file, hold.line, "")
    frame, own = thread.frames[hold.frame], {id(frame) for frame in thread.user_frames}
    callers = [caller for caller in thread.frames[: hold.frame] if id(caller) in own]
    if id(frame) in own or not callers:
        return Location(frame.file, hold.line, frame.function)
    return thread.locate(callers[-1])


def _held(thread: Thread) -> list[str]:
    return [hold.key for hold in thread.holds]


def holders(thread: ThreadNode, lock: Lock) -> list[ThreadNode]:
    job, process = thread.job, thread.process
    if lock.owner is not None or lock.has_owner_ended:
        others = (p for p in job.capture.processes if p.host == process.host)
        found = (job.thread(p, lock.owner) for p in (others if lock.is_shared else [process]))
        return list(filter(None, found))
    threads = (
        job.lock_holders(process.host, lock.key)
        if lock.is_shared
        else job.threads_by(process, _held, lock.key)
    )
    holds = {other: hold for other in threads if (hold := hold_of(other, lock))}
    certain = [other for other, hold in holds.items() if not hold.is_inferred]
    if certain or list(holds) != [thread]:
        return certain or [other for other in holds if other is not thread]
    # `acquire()` twice is also how a thread waits for another to call `release()`.
    may_be_released = any(
        lock.key in other.record.may_release or (other.user_frames and not other.record.lock)
        for other in thread.siblings
    )
    return [] if may_be_released and not _is_reentered(thread, holds[thread]) else [thread]


def _is_reentered(thread: ThreadNode, hold: Hold) -> bool:
    return hold.frame < len(thread.frames) - 1


def is_owner_known(holder: ThreadNode, lock: Lock) -> bool:
    hold = hold_of(holder, lock)
    return lock.owner == holder.record.tid or (hold is not None and not hold.is_inferred)


def _releases_soon(holder: ThreadNode, lock: Lock) -> bool:
    """Whether it is in a short wait, inside a `with` that is itself inside its loop."""
    hold, loop = hold_of(holder, lock), holder.innermost_loop
    if not (hold and loop and holder.is_due):
        return False
    depth = next((index for index, frame in enumerate(holder.frames) if frame is loop[0]), -1)
    return (depth, loop[1].start) < (hold.frame, hold.line)


def lock_wait(thread: ThreadNode) -> Wait | None:
    if (lock := wanted_lock(thread)) is None:
        return None
    owners = holders(thread, lock)
    is_read = bool(owners) and all(is_owner_known(owner, lock) for owner in owners)
    own, task = hold_of(thread, lock), thread.record.task
    is_closed = is_read or (own is not None and _is_reentered(thread, own))
    # Any thread may release a lock that no `with` holds, as one that serves as a signal.
    named = [] if is_closed else named_releasers(thread)
    children = thread.job.children(thread.process) if lock.is_signal and not named else []
    lost = [thread.job.main(child) for child in children if child.state == "zombie"]
    coming = list(filter(is_on_its_way, named))
    # Workers take turns at a queue under its lock, so all but one wait for that lock when idle.
    is_of_queue = lock.is_shared and not lock.name and lock.owner is None
    is_kept = bool(owners) and not (coming or is_of_queue or _releases_soon(owners[0], lock))
    return Wait(
        coming or owners or named or lost,
        f"wants {lock_name(lock)}",
        basis=Basis.READ if is_read else Basis.INFERRED,
        needs_all=False,
        is_closed=is_closed,
        is_timed=thread.wakes_in is not None or bool(task and task.may_time_out),
        is_withheld=is_kept,
        kind=Kind.LOCK,
    )
