"""A forked child that waits for what its parent had: a lock, or a pool of threads."""

from __future__ import annotations

from hangscope.analyzers.graph import DeadEnd, WaitGraph
from hangscope.analyzers.label import Label
from hangscope.analyzers.liveness import Basis
from hangscope.analyzers.motion import Motion
from hangscope.analyzers.thread import ThreadNode
from hangscope.model.capture import Lock
from hangscope.plugins.threads.lock_causes import holding
from hangscope.plugins.threads.lock_waits import lock_name, wanted_lock
from hangscope.plugins.torch.facts import LOADER_WORKER

_OPENMP = ("libgomp", "libomp", "libiomp")


def lost_in_fork(thread: ThreadNode, graph: WaitGraph) -> DeadEnd | None:
    """Return a dead end for a wait on a lock's holder, or OpenMP threads, lost in a fork."""
    if lock := _inherited_lock(thread):
        is_known = lock.has_owner_ended or bool(_holders(thread, lock))
        return DeadEnd(Basis.READ if is_known else Basis.INFERRED, is_closed=True)
    return DeadEnd(Basis.INFERRED, is_closed=True) if _waits_for_openmp(thread) else None


def _inherited_lock(thread: ThreadNode) -> Lock | None:
    lock = wanted_lock(thread)
    is_lost = lock and lock.is_inherited and not lock.is_shared and not thread.ends_soon
    return lock if is_lost else None


def _holders(thread: ThreadNode, lock: Lock) -> list[ThreadNode]:
    parent = thread.job.parent(thread.process)
    threads = (*(thread.job.threads(parent) if parent else ()), thread)
    return [other for other in threads if any(h.key == lock.key for h in other.record.holds)]


def explain_inherited_lock(thread: ThreadNode, graph: WaitGraph) -> Label | None:
    if (dead_end := lost_in_fork(thread, graph)) is None:
        return None
    if lock := _inherited_lock(thread):
        name, holders = lock_name(lock), _holders(thread, lock)[:1]
        evidence = [f"in the parent, {holding(h, lock)}" for h in holders if h is not thread]
        if dead_end.basis is not Basis.READ:
            evidence.append("its holder is unknown; no thread of this process has it")
    else:
        name = "OpenMP's threads"
        evidence = ["OpenMP was used before the fork, and its threads did not come along"]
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
    return Label(
        "fork-inherited-lock",
        lambda culprits, _: f"{culprits.waits} for {name}{since}",
        evidence=evidence,
        help=[advice],
    )


def _waits_for_openmp(thread: ThreadNode) -> bool:
    """Return whether a forked child is blocked in OpenMP while none of its threads works.

    It then waits for its parent's team of native threads, which the fork did not copy.
    """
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
