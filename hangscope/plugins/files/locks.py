"""Waits for a file's lock, and such a lock that is not going to be released."""

from __future__ import annotations

from hangscope.analyzers import claims, wording
from hangscope.analyzers.graph import Cycle, DeadEnd, Outside, WaitGraph
from hangscope.analyzers.label import Label
from hangscope.analyzers.liveness import Basis, Kind
from hangscope.analyzers.node import Wait
from hangscope.analyzers.thread import ThreadNode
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
    return Wait(
        holders,
        reason,
        basis=Basis.INFERRED,  # the kernel says which process holds it, and not which thread
        needs_all=False,
        is_closed=bool(holders),
        is_withheld=True,
        kind=Kind.FILE_LOCK,
    )


def foreign_lock(thread: ThreadNode, graph: WaitGraph) -> DeadEnd | None:
    """Return a dead end for a wait on a file lock that no process of the job is known to hold."""
    lock = thread.record.file_lock
    if lock is None or claims.own_wait(thread, graph) is not Kind.FILE_LOCK:
        return None
    if lock.holder:
        holder = Outside(f"pid {lock.holder} ({lock.holder_name})", "working")
        return DeadEnd(Basis.GUESSED, holder) if lock.is_holder_running else DeadEnd(Basis.INFERRED)
    # A lock by existence need not be kept open, so a rank that is at work may be its holder.
    is_work_done = any(main.motion.is_work for main in thread.job.main_threads)
    if lock.is_stale:
        return None if is_work_done else DeadEnd(Basis.INFERRED)
    return DeadEnd(Basis.GUESSED, Outside("its holder", "working" if is_work_done else "unknown"))


def explain_foreign_lock(thread: ThreadNode, graph: WaitGraph) -> Label | None:
    if not (foreign_lock(thread, graph) and (lock := thread.record.file_lock)):
        return None
    evidence = []
    if lock.holder:
        state = f"held by pid {lock.holder} ({lock.holder_name}), outside the job"
        advice = f"let pid {lock.holder} finish, or end it if it is left over from an earlier run"
    elif lock.is_stale:
        state = "which is stale"
        evidence = ["no process on this host has it open; one on another host could not be seen"]
        is_exact = "***" not in lock.path and "\ufffd" not in lock.path  # nothing masked or lost
        advice = "if no other job uses it, delete it"
        advice += f": {advised('rm', lock.path)}" * is_exact
    else:
        state = "held from elsewhere"
        advice = "look for its holder on other hosts, or among other users"
    return Label(
        "file-lock",
        lambda culprits, _: f"{culprits.waits} for the lock {lock.path}, {state}",
        evidence=evidence,
        help=[advice],
    )


def explain_stuck_lock_holder(thread: ThreadNode, graph: WaitGraph) -> Label | None:
    waiters = claims.waiters_by(Kind.FILE_LOCK, thread, graph)
    return _held_by_job(waiters[0]) if waiters and not thread.motion.is_work else None


def explain_lock_cycle(cycle: Cycle, graph: WaitGraph) -> Label | None:
    return _held_by_job(waiter) if (waiter := cycle.waiting_for(Kind.FILE_LOCK)) else None


def _held_by_job(waiter: ThreadNode) -> Label:
    lock = waiter.record.file_lock
    assert lock
    process = waiter.job.process(waiter.process.host, lock.holder) or waiter.process
    holder, wanting = wording.subject([waiter.job.main(process)]), wording.subject([waiter])
    if process is waiter.process and not any(other.user_frames for other in waiter.siblings):
        return Label(
            "file-lock",
            f"{wanting.waits} for the lock {lock.path}, which it holds itself",
            evidence=["a lock belongs to one opening of its file, and it has opened that twice"],
            fault="code",
            help=["take it once, or use one lock object for the file in both places"],
        )
    return Label(
        "file-lock",
        f"{holder} keeps the lock {lock.path}, for which {wanting.waits}",
        evidence=[f"pid {lock.holder} holds it"],
        fault="code",
        help=[
            "release the lock before waiting for anything else"
            + ", above all for other ranks" * bool(waiter.job.ranks)
        ],
    )
