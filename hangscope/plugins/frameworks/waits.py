"""A framework that waits, in a way of its own, for processes that it has started."""

from __future__ import annotations

from hangscope.analyzers.node import Wait
from hangscope.analyzers.thread import GONE, ThreadNode
from hangscope.frameworks import WORKER_WAITS
from hangscope.plugins.processes.pools import is_helper, is_idle_worker, pool_workers
from hangscope.plugins.torch.facts import LOADER_WORKER


def worker_wait(thread: ThreadNode) -> Wait | None:
    if (known := next((wait for wait in WORKER_WAITS if thread.is_in(wait.pattern)), None)) is None:
        return None
    if known.is_pool:
        workers = [worker for worker in pool_workers(thread) if not is_idle_worker(worker)]
    else:
        children = (p for p in thread.job.children(thread.process) if p.state not in GONE)
        workers = [
            worker
            for worker in map(thread.job.main, children)
            if not is_helper(worker) and not LOADER_WORKER.find(worker.frames)
        ]
    return Wait(workers, known.reason, needs_all=known.is_pool) if workers else None
