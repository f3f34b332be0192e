"""A thread that asks a DataLoader for a batch waits for that loader's workers."""

from __future__ import annotations

from hangscope import frames as known
from hangscope.analyzers.actor import Actor
from hangscope.analyzers.graph import Wait
from hangscope.analyzers.torch_facts import BATCH_WAIT
from hangscope.patterns import FramePattern

_QUEUE_READ = FramePattern("multiprocessing/queues.py", "get")


def batch_wait(actor: Actor) -> Wait | None:
    if not actor.is_in(BATCH_WAIT):
        return None
    children = map(actor.job.main, actor.job.descendants(actor.process))
    workers = [child for child in children if known.LOADER_WORKER.find(child.frames)]
    # A worker that waits for its next index owes nothing, unless it cannot run to receive one.
    owing = [worker for worker in workers if not (worker.is_alive and _is_idle(worker))]
    return Wait(owing, "next batch from the DataLoader") if owing else None


def _is_idle(worker: Actor) -> bool:
    return any(
        known.LOADER_WORKER.matches(caller) and _QUEUE_READ.matches(callee)
        for caller, callee in zip(worker.frames, worker.frames[1:], strict=False)
    )
