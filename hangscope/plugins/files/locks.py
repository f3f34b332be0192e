"""Waits for a file's lock, and such a lock that is not going to be released."""

from __future__ import annotations

from collections.abc import Sequence

from hangscope.analyzers import context, wording
from hangscope.analyzers.cause import Cause
from hangscope.analyzers.graph import Cycle, WaitGraph
from hangscope.analyzers.liveness import Kind
from hangscope.analyzers.motion import Motion
from hangscope.analyzers.node import Wait
from hangscope.analyzers.thread import ThreadNode
from hangscope.model.diagnosis import Confidence, Status
from hangscope.shell import advised


def file_lock_wait(thread: ThreadNode) -> Wait | None:
    if (lock := thread.record.file_lock) is None:
        return None
    process = thread.job.process(thread.process.host, lock.holder)
    holders = [thread.job.main(process)] if process else []
    if process is thread.process:  # through another descriptor, which any of its threads may own
        holders = [other for other in thread.siblings if other.user_frames] or [thread]
    name = "/".join(lock.path.split("/")[-2 if lock.path.endswith("/lock") else -1 :])
    reason = f"wants the lock on {name}"
    return Wait(holders, reason, needs_all=False, is_closed=bool(holders), kind=Kind.FILE_LOCK)


def explain_foreign_lock(thread: ThreadNode, graph: WaitGraph) -> Cause | None:
    """Its holder is no process of the job."""
    if (
        context.own_wait(thread, graph) != Kind.FILE_LOCK
        or (lock := thread.record.file_lock) is None
    ):
        return None
    confidence: Confidence = "possible"
    status: Status = "slow" if lock.is_holder_running else "hang"
    is_work_done = any(main.motion.is_work for main in thread.job.main_threads)
    evidence = []
    if lock.holder:
        state = f"held by pid {lock.holder} ({lock.holder_name}), outside the job"
        advice = f"let pid {lock.holder} finish, or end it if it is left over from an earlier run"
        confidence = "possible" if lock.is_holder_running else "likely"
    elif lock.is_stale:
        # A lock by existence need not be kept open, so a rank that is at work may be its holder.
        if is_work_done:
            return None
        state, confidence = "which is stale", "likely"
        evidence = ["no process on this host has it open; one on another host could not be seen"]
        is_exact = "***" not in lock.path and "\ufffd" not in lock.path  # nothing masked or lost
        advice = "if no other job uses it, delete it"
        advice += f": {advised('rm', lock.path)}" * is_exact
    else:
        state, status = "held from elsewhere", "slow" if is_work_done else "inconclusive"
        advice = "look for its holder on other hosts, or among other users"
    return Cause(
        "file-lock",
        confidence,
        [thread],
        lambda culprits, _: f"{culprits.waits} for the lock {lock.path}, {state}",
        evidence=evidence,
        help=[advice],
        status=status,
    )


def explain_stuck_lock_holder(thread: ThreadNode, graph: WaitGraph) -> Cause | None:
    waiters = context.waiters_by(Kind.FILE_LOCK, thread, graph)
    if not waiters or thread.motion.is_work or thread.motion is Motion.UNKNOWN or thread.ends_soon:
        return None
    is_lasting = context.is_lasting(thread) and not (
        thread.motion is Motion.POLLING and thread.has_moved
    )
    return _held_by_job([thread], waiters[0], "likely" if is_lasting else "possible")


def explain_lock_cycle(cycle: Cycle, graph: WaitGraph) -> Cause | None:
    waiter = cycle.waiting_for(Kind.FILE_LOCK)
    return _held_by_job(cycle.members, waiter, "likely") if waiter and cycle.is_closed else None


def _held_by_job(
    culprits: Sequence[ThreadNode], waiter: ThreadNode, confidence: Confidence
) -> Cause:
    lock = waiter.record.file_lock
    assert lock
    process = waiter.job.process(waiter.process.host, lock.holder) or waiter.process
    holder, wanting = wording.subject([waiter.job.main(process)]), wording.subject([waiter])
    return Cause(
        "file-lock",
        confidence,
        culprits,
        lambda *_: f"{holder} keeps the lock {lock.path}, for which {wanting.waits}",
        evidence=[f"pid {lock.holder} holds it"],
        fault="code",
        help=["release the lock before waiting for anything else, above all for other ranks"],
    )
