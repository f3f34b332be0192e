"""A forked child that waits for what its parent had: a lock, or a pool of threads."""

from __future__ import annotations

from hangscope.analyzers.cause import Cause
from hangscope.analyzers.graph import WaitGraph
from hangscope.analyzers.motion import Motion
from hangscope.analyzers.thread import ThreadNode
from hangscope.model.diagnosis import Confidence
from hangscope.plugins.threads.lock_causes import holding
from hangscope.plugins.threads.lock_waits import lock_name, wanted_lock
from hangscope.plugins.torch.facts import LOADER_WORKER

_OPENMP = ("libgomp", "libomp", "libiomp")


def explain_inherited_lock(thread: ThreadNode, graph: WaitGraph) -> Cause | None:
    lock = wanted_lock(thread)
    parent = thread.job.parent(thread.process)
    if lock and lock.is_inherited and not lock.is_shared and not thread.ends_soon:
        name, threads = lock_name(lock), thread.job.threads(parent) if parent else []
        holders = [
            other
            for other in (*threads, thread)
            if any(h.key == lock.key for h in other.record.holds)
        ]
        evidence = [
            f"in the parent, {holding(holder, lock)}"
            for holder in holders[:1]
            if holder is not thread
        ]
        is_known = bool(holders) or lock.has_owner_ended
        evidence += ["its holder is unknown; no thread of this process has it"] * (not is_known)
        confidence: Confidence = "confirmed" if is_known else "likely"
    elif _waits_for_openmp(thread):
        name, confidence = "OpenMP's threads", "likely"
        evidence = ["OpenMP was used before the fork, and its threads did not come along"]
    else:
        return None
    advice = (
        'start the child with the "forkserver" or "spawn" method, or make the lock in the child'
    )
    if LOADER_WORKER.find(thread.frames):
        advice = 'pass multiprocessing_context="forkserver" to the DataLoader, '
        advice += "or make the lock in worker_init_fn"
    if not lock:
        advice = (
            'use the "forkserver" or "spawn" method, or `torch.set_num_threads(1)` in the child'
        )
    since = ", held at the fork by a thread that it does not have" if lock else ", lost in a fork"
    return Cause(
        "fork-inherited-lock",
        confidence,
        [thread],
        lambda culprits, _: f"{culprits.waits} for {name}{since}",
        evidence=evidence,
        help=[advice],
        is_deadlock=True,
    )


def _waits_for_openmp(thread: ThreadNode) -> bool:
    """A team's threads are native ones; a child that has none waits for its parent's."""
    syscall = thread.record.syscall
    libraries = (
        [frame.library for frame in thread.record.native[-3:]] + [syscall.library or ""]
        if syscall
        else []
    )
    return (
        thread.process.is_fork
        and thread.motion is Motion.BLOCKED
        and any(library.startswith(_OPENMP) for library in libraries)
        and not any(other.motion.is_work for other in thread.siblings)
    )
