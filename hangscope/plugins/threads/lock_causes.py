"""Locks that are never released: in a deadlock, by a stuck holder, or for want of any holder."""

from __future__ import annotations

from hangscope.analyzers import context, idling, wording
from hangscope.analyzers.activity import activity_of
from hangscope.analyzers.cause import Cause
from hangscope.analyzers.graph import Cycle, WaitGraph
from hangscope.analyzers.liveness import Kind
from hangscope.analyzers.motion import Motion
from hangscope.analyzers.thread import ThreadNode
from hangscope.model.capture import Lock
from hangscope.model.diagnosis import Confidence
from hangscope.plugins.threads.lock_waits import (
    hold_of,
    holders,
    is_owner_known,
    lock_name,
    taken_at,
    wanted_lock,
)

_MOST_NOTES = 3


def holding(holder: ThreadNode, lock: Lock) -> str:
    hold = hold_of(holder, lock)
    where = f", taken at {taken_at(holder, hold)}" if hold else ""
    doubt = "" if is_owner_known(holder, lock) else " (inferred from the source)"
    return f"{wording.thread_name(holder)} holds {lock_name(lock)}{where}{doubt}"


def explain_deadlock(cycle: Cycle, graph: WaitGraph) -> Cause | None:
    """Threads that wait for each other through locks, joins, futures or queues."""
    if not (cycle.is_local and cycle.is_closed) or cycle.waiting_for(Kind.GIL):
        return None
    members = cycle.members
    if any(thread.ends_soon for thread in members):
        return None
    wants = {thread: lock for thread in members if (lock := wanted_lock(thread))}
    evidence = [
        holding(holder, lock)
        for thread, lock in wants.items()
        for holder in graph.targets(thread)
        if holder in holders(thread, lock) and holder in members and isinstance(holder, ThreadNode)
    ]
    waits = [graph.waits[thread] for thread in members]
    is_timed = any(thread.wakes_in is not None for thread in members)
    # Whichever of several would do, none can: the cycle has no way out.
    is_exact = all(wait.is_exact for wait in waits)
    confidence: Confidence = "confirmed" if is_exact else "possible" if is_timed else "likely"
    if len(members) == 1 and wants:
        what = f"waits for {lock_name(wants[members[0]])}, which it holds itself"
        advice = "use an RLock, or take no lock in a signal handler, finalizer or callback"
        if members[0].record.task:
            advice = "asyncio's locks are not reentrant: take it once, in the outermost caller"
    elif len(wants) == len(members):
        what = "each want a lock that another holds"
        advice = "take these locks in one order everywhere, or merge them into one"
    elif wants:
        what = "wait for each other, one of them holding a lock"
        advice = "release the lock before waiting for another thread or process"
    elif any(graph.waits[thread].kind == Kind.TASK for thread in members):
        what = f"{'waits' if len(members) == 1 else 'wait'} for tasks queued behind, in one pool"
        advice = "do not wait for a future inside a task of the same executor; use a second one"
    else:
        what = "wait for each other"
        advice = (
            "let one of these waits end: by a sentinel on the queue, `task_done()` or a timeout"
        )
    return Cause(
        "lock-deadlock",
        confidence,
        members,
        lambda culprits, _: f"{culprits} {what}",
        evidence=list(dict.fromkeys(evidence))[:_MOST_NOTES],
        help=[advice],
        is_deadlock=confidence != "possible",
    )


def explain_ownerless_lock(thread: ThreadNode, graph: WaitGraph) -> Cause | None:
    lock = wanted_lock(thread)
    if (
        lock is None
        or thread.ends_soon
        or any(t.task and t.task.omitted for t in thread.process.threads)
    ):
        return None
    job, name = thread.job, lock_name(lock)
    if lock.has_owner_ended:
        who, evidence = (
            "whose holder has ended",
            ["the thread that it records as its owner is gone"],
        )
        confidence: Confidence = "confirmed"
    elif lock.is_shared:
        dead = [
            p
            for p in job.capture.processes
            if p.state == "zombie" and p.host == thread.process.host
        ]
        if not dead and lock.is_signal:
            return None
        who, confidence = "which no live process is seen to hold", "likely" if dead else "possible"
        evidence = [
            f"pid {p.pid}, which may have held it, {wording.ended(p.exit_status)}" for p in dead[:2]
        ]
    elif lock.kind == "Semaphore" and thread.process.ended_workers:
        return None  # as often a signal, from the one that has ended
    else:
        # Another thread may have taken it in a function that has returned, and release it later.
        others = [other for other in thread.siblings if other.user_frames and not other.record.lock]
        is_doubtful = bool(others) and not context.is_sealed(thread)
        who, confidence = "whose holder is unknown", "possible" if is_doubtful else "likely"
        evidence = ["no thread is inside a `with` on it; whoever acquired it has ended or returned"]
        evidence += [
            f"thread {w.name} has ended" for w in thread.process.ended_workers[:1] if not w.pid
        ]
    return Cause(
        "lock-held",
        confidence,
        [thread],
        lambda culprits, _: f"{culprits.waits} for {name}, {who}",
        evidence=evidence,
        help=[
            "take it with `with`, so that an error releases it; do not kill a process that holds it"
        ],
    )


def _releases_soon(holder: ThreadNode, lock: Lock) -> bool:
    """A short wait inside a `with` that is itself inside the loop."""
    hold, loop = hold_of(holder, lock), holder.innermost_loop
    if not (hold and loop and holder.is_due):
        return False
    depth = next((index for index, frame in enumerate(holder.frames) if frame is loop[0]), -1)
    return (depth, loop[1].start) < (hold.frame, hold.line)


def explain_stuck_holder(thread: ThreadNode, graph: WaitGraph) -> Cause | None:
    """The end of the chain holds a lock, or keeps its holder waiting, and has no better reason."""
    waiters = context.waiters_by(Kind.LOCK, thread, graph)
    if not waiters or thread.motion.is_work or thread.ends_soon or thread.motion is Motion.UNKNOWN:
        return None
    waiter = waiters[0]
    holder = next((t for t in graph.targets(waiter) if t is thread), graph.targets(waiter)[0])
    if not (lock := waiter.record.lock) or not isinstance(holder, ThreadNode):
        return None
    if holder not in holders(waiter, lock) or (holder is thread and _releases_soon(thread, lock)):
        return None
    # Workers take turns at a queue under its lock, so all but one wait for that lock when idle.
    if lock.is_shared and not lock.name:
        return None
    is_sure = (
        graph.waits[waiter].is_certain
        and context.is_lasting(thread)
        and not idling.is_serving(thread)
    )
    doing, name = activity_of(thread), lock_name(lock)
    return Cause(
        "lock-held",
        "likely" if is_sure else "possible",
        [thread],
        lambda culprits, _: f"{culprits.is_} {doing}, and {name} stays locked meanwhile",
        evidence=[holding(holder, lock)],
        help=["release the lock before this wait, or give the wait a timeout"],
    )
