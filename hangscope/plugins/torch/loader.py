"""A thread that asks a DataLoader for a batch waits for that loader's workers."""

from __future__ import annotations

from hangscope.analyzers.node import Wait
from hangscope.analyzers.thread import ThreadNode
from hangscope.patterns import FramePattern
from hangscope.plugins.torch.facts import BATCH_WAIT, LOADER_WORKER

_QUEUE_READ = FramePattern("multiprocessing/queues.py", "get")


def batch_wait(thread: ThreadNode) -> Wait | None:
    if not thread.is_in(BATCH_WAIT):
        return None
    children = map(thread.job.main, thread.job.descendants(thread.process))
    workers = [child for child in children if LOADER_WORKER.find(child.frames)]
    # A worker that waits for its next index owes nothing, unless it cannot run to receive one.
    owing = [worker for worker in workers if not (worker.is_alive and _is_idle(worker))]
    return Wait(owing, "next batch from the DataLoader") if owing else None


def _is_idle(worker: ThreadNode) -> bool:
    return any(
        LOADER_WORKER.matches(caller) and _QUEUE_READ.matches(callee)
        for caller, callee in zip(worker.frames, worker.frames[1:], strict=False)
    )
