"""A forked child that waits for what only its parent has: a lock's holder, or other threads."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

from hangscope.analyzers import idling, libraries
from hangscope.analyzers.graph import DeadEnd, WaitGraph
from hangscope.analyzers.label import Label
from hangscope.analyzers.liveness import Basis
from hangscope.analyzers.motion import Motion
from hangscope.analyzers.thread import ThreadNode
from hangscope.model.capture import Lock
from hangscope.plugins.threads.callbacks import waits_in_library
from hangscope.plugins.threads.facts import WORKERS
from hangscope.plugins.threads.lock_causes import holding
from hangscope.plugins.threads.lock_waits import lock_name, wanted_lock
from hangscope.plugins.torch.facts import LOADER_WORKER

_OPENMP = ("libgomp", "libomp", "libiomp")


class _Lost(NamedTuple):
    name: str
    evidence: str
    otherwise: str  # what helps besides another way of starting the child


def lost_in_fork(thread: ThreadNode, graph: WaitGraph) -> DeadEnd | None:
    """Return a dead end for a wait on a lock's holder, or on other threads, lost in a fork."""
    if lock := _inherited_lock(thread):
        is_known = lock.has_owner_ended or bool(_holders(thread, lock))
        return DeadEnd(Basis.READ if is_known else Basis.INFERRED, is_closed=True)
    call = thread.record.syscall
    is_within = call is not None and (call.is_private or waits_in_library(thread))
    if not (is_within or _is_in_openmp(thread)) or not _lost_threads(thread):
        return None
    if thread.motion is Motion.BLOCKED and thread.wakes_in is None:
        is_alone = _is_in_openmp(thread) or not any(o.frames for o in libraries.colleagues(thread))
        return DeadEnd(Basis.INFERRED, is_closed=True) if is_alone else DeadEnd(Basis.GUESSED)
    is_polling = thread.motion is Motion.POLLING and not (thread.has_moved or thread.loop)
    is_long = thread.motion is Motion.BLOCKED and not thread.is_due
    return DeadEnd(Basis.GUESSED) if is_polling or is_long else None


def _inherited_lock(thread: ThreadNode) -> Lock | None:
    lock = wanted_lock(thread)
    is_lost = lock and lock.is_inherited and not lock.is_shared and not thread.ends_soon
    return lock if is_lost else None


def _holders(thread: ThreadNode, lock: Lock) -> list[ThreadNode]:
    threads = (*_in_parent(thread), thread)
    return [other for other in threads if any(h.key == lock.key for h in other.record.holds)]


def _in_parent(thread: ThreadNode) -> list[ThreadNode]:
    parent = thread.job.parent(thread.process)
    return thread.job.threads(parent) if parent else []


def _lost_threads(thread: ThreadNode) -> _Lost | None:
    """Return the threads of its parent that a forked child's wait needs, while none here works."""
    if not thread.process.is_fork or any(other.motion.is_work for other in thread.siblings):
        return None
    if _is_in_openmp(thread):
        has_torch = "torch" in thread.process.versions
        setting = "`torch.set_num_threads(1)` in the child" if has_torch else "OMP_NUM_THREADS=1"
        evidence = "OpenMP was used before the fork, and its threads did not come along"
        return _Lost("OpenMP's threads", evidence, f"use {setting}")
    return _referred_to(thread) or _of_its_library(thread)


def _referred_to(thread: ThreadNode) -> _Lost | None:
    workers, there = thread.record.fact(WORKERS, []), _in_parent(thread)
    for worker in workers if all(w.has_ended and not w.pid for w in workers) else ():
        if worker.is_loop and any(map(idling.runs_event_loop, there)):
            name = "an event loop's thread"
        elif any(other.record.name == worker.name and not other.is_main for other in there):
            name = f"thread {worker.name.partition(' (')[0]}"
        else:
            continue
        evidence = f"`{worker.reference}` refers to {name}, which runs only in the parent"
        return _Lost(name, evidence, "make the object that owns it in the child")
    return None


def _of_its_library(thread: ThreadNode) -> _Lost | None:
    files = [f.library for f in libraries.foreign(libraries.innermost_native(thread))[-1:]]
    if not (library := libraries.library_of(thread) or next(iter(files), None)):
        return None

    def kinds(threads: list[ThreadNode]) -> list[str]:
        return [
            re.sub(r"\d+", "", other.record.name)
            for other in filter(libraries.is_helper, threads)
            if library
            in (*libraries.libraries_in(other), *(f.library for f in other.record.native))
        ]

    here, name = set(kinds(thread.siblings)), library.partition(" ")[0]
    if not (count := sum(kind not in here for kind in kinds(_in_parent(thread)))):
        return None
    threads = "1 thread" if count == 1 else f"{count} threads"
    evidence = f"the parent has {threads} of {library} that the fork did not copy"
    return _Lost(f"the threads of {name}", evidence, f"do not use {name} before the fork")


def _is_in_openmp(thread: ThreadNode) -> bool:
    syscall = thread.record.syscall
    files = [*(f.library for f in thread.record.native[-3:]), syscall and syscall.library]
    return thread.motion is Motion.BLOCKED and any(f and f.startswith(_OPENMP) for f in files)


def notes(thread: ThreadNode) -> Iterator[str]:
    is_outward = thread.record.descriptors or (thread.record.lock and thread.record.lock.is_shared)
    if not is_outward and (lost := _lost_threads(thread)):
        yield lost.evidence


def explain_fork(thread: ThreadNode, graph: WaitGraph) -> Label | None:
    if (dead_end := lost_in_fork(thread, graph)) is None:
        return None
    is_loader, evidence = LOADER_WORKER.find(thread.frames), []
    if lock := _inherited_lock(thread):
        what = f"{lock_name(lock)}, held at the fork by a thread that it does not have"
        holders = _holders(thread, lock)[:1]
        evidence = [f"in the parent, {holding(h, lock)}" for h in holders if h is not thread]
        if dead_end.basis is not Basis.READ:
            evidence.append("its holder is unknown; no thread of this process has it")
        otherwise = f"make the lock in {'worker_init_fn' if is_loader else 'the child'}"
        otherwise *= not libraries.library_of(thread)
    elif lost := _lost_threads(thread):
        what, otherwise = f"{lost.name}, lost in a fork", lost.otherwise
    advice = 'start the child with the "forkserver" or "spawn" method'
    advice = 'pass multiprocessing_context="forkserver" to the DataLoader' if is_loader else advice
    return Label(
        "fork-inherited-lock",
        lambda culprits, _: f"{culprits.waits} for {what}",
        evidence=evidence,
        help=[", or ".join(filter(None, [advice, otherwise]))],
    )
