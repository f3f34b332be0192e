"""A thread that waits for a pool of processes waits for the workers that have a task."""

from __future__ import annotations

from hangscope.analyzers.liveness import Kind
from hangscope.analyzers.motion import Motion
from hangscope.analyzers.node import Wait
from hangscope.analyzers.thread import ThreadNode
from hangscope.patterns import FramePattern
from hangscope.plugins.threads.lock_waits import holders, wanted_lock

POOL_RESULT = FramePattern("multiprocessing/pool.py", "get", "wait", "next", "join")
# It spins for as long as a result lies unread.
POOL_KEEPER = FramePattern("multiprocessing/pool.py", "_handle_workers")
_POOL_THREADS = FramePattern("multiprocessing/pool.py", "_handle_tasks", "_handle_results")
_MANAGER = FramePattern("concurrent/futures/process.py", "wait_result_broken_or_wakeup")
_PROCESS_WORKERS = [
    FramePattern("multiprocessing/pool.py", "worker"),
    FramePattern("concurrent/futures/process.py", "_process_worker"),
]
_NEXT_TASK = [
    FramePattern("multiprocessing/queues.py", "get"),
    FramePattern("queue.py", "get"),
]
_HELPERS = [
    FramePattern("multiprocessing/resource_tracker.py", "main"),
    FramePattern("multiprocessing/forkserver.py", "main"),
]


def is_helper(thread: ThreadNode) -> bool:
    """Return whether this is multiprocessing's resource tracker or forkserver, which only wait."""
    return any(pattern.matches(frame) for pattern in _HELPERS for frame in thread.frames[-3:])


def lost_children(thread: ThreadNode, *, others_remain: bool) -> list[ThreadNode]:
    """Return the main threads of the children that have ended and not been reaped.

    If any failed, or `others_remain`, only those that failed count.
    """
    ended = [child for child in thread.job.children(thread.process) if child.state == "zombie"]
    failed = [child for child in ended if child.exit_status]
    return list(map(thread.job.main, failed if failed or others_remain else ended))


def pool_workers(thread: ThreadNode) -> list[ThreadNode]:
    return [
        other for other in thread.relatives if any(p.find(other.frames) for p in _PROCESS_WORKERS)
    ]


def is_idle_worker(worker: ThreadNode) -> bool:
    calls = list(zip(worker.frames, worker.frames[1:], strict=False))
    loops = [callee for caller, callee in calls if any(p.matches(caller) for p in _PROCESS_WORKERS)]
    in_simple_queue = any(pattern.matches(worker.frames[-1]) for pattern in _PROCESS_WORKERS)
    asks = in_simple_queue or (bool(loops) and any(p.matches(loops[-1]) for p in _NEXT_TASK))
    # Idle workers queue up for the task queue's lock, which the first of them must hold.
    is_locked_out = (lock := wanted_lock(worker)) is not None and not holders(worker, lock)
    return worker.is_alive and asks and not is_locked_out and worker.motion is Motion.BLOCKED


def _feeds_pool(thread: ThreadNode) -> bool:
    """Return whether a pool's own thread is running the user's task generator or callback."""
    return bool(thread.user_frames) and _POOL_THREADS.find(thread.frames) is not None


def pool_wait(thread: ThreadNode) -> Wait | None:
    is_pool = thread.is_in(POOL_RESULT)
    managed = (thread, *(thread.siblings if thread.awaits_future else ()))
    is_executor = any(_MANAGER.find(other.frames) for other in managed)
    if not (is_pool or is_executor):
        return None
    workers = pool_workers(thread)
    busy = [worker for worker in workers if worker is not thread and not is_idle_worker(worker)]
    busy = busy or [
        other for other in thread.siblings if other.motion.is_work or _feeds_pool(other)
    ]
    return (
        Wait(busy, "a result from its pool", needs_all=False, kind=Kind.POOL)
        if busy or not thread.awaits_future
        else None
    )
