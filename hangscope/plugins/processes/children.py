"""A thread that waits for a child process to end."""

from __future__ import annotations

from hangscope import frames as known
from hangscope.analyzers.liveness import Basis
from hangscope.analyzers.motion import Motion
from hangscope.analyzers.node import Wait
from hangscope.analyzers.thread import GONE, ThreadNode
from hangscope.patterns import FramePattern
from hangscope.plugins.processes.pools import is_helper
from hangscope.plugins.threads.facts import WORKERS

_SPAWN_JOIN = FramePattern("torch/multiprocessing/spawn.py", "join")


def child_wait(thread: ThreadNode) -> Wait | None:
    job = thread.job
    is_joining = thread.is_in(known.PROCESS_JOIN, known.SUBPROCESS_WAIT, _SPAWN_JOIN)
    if not (is_joining or thread.syscall in ("wait4", "waitid")):
        return None
    children = [
        child
        for child in job.descendants(thread.process)
        if child.state not in GONE and not is_helper(job.main(child))
    ]
    wanted = {frame.integer("pid") for frame in thread.stack.library}
    if thread.is_in(known.SUBPROCESS_WAIT) and thread.record.descriptors:
        referred = {worker.pid for worker in thread.record.fact(WORKERS, [])}
        ended = (child for child in job.children(thread.process) if child.state in GONE)
        if referred and referred <= {child.inner_pid or child.pid for child in ended}:
            return None  # only the child's pipe is left to wait for
    if thread.record.syscall and thread.syscall == "wait4":
        wanted.add(thread.record.syscall.argument)
    named = [child for child in children if (child.inner_pid or child.pid) in wanted]
    own = [child for child in children if child.parent == thread.process.pid]
    awaited = [job.main(child) for child in named or own or children]
    is_timed = thread.motion is not Motion.BLOCKED or thread.wakes_in is not None
    return _for_end_of(awaited, Basis.READ, is_timed=is_timed)


def wrapper_wait(thread: ThreadNode) -> Wait | None:
    """Return the wait of a non-Python program for its children and its working threads.

    A wrapper such as `timeout` or `make` shows no stack, and may wait in any system call.
    """
    is_opaque = not thread.is_python or (
        thread.process.role == "launcher" and thread.syscall == "sigtimedwait"
    )
    if not (is_opaque and thread.is_main):
        return None
    children = (child for child in thread.job.children(thread.process) if child.state not in GONE)
    working = (other for other in thread.siblings if other.motion.is_work)
    return _for_end_of([*map(thread.job.main, children), *working], Basis.INFERRED)


def _for_end_of(awaited: list[ThreadNode], basis: Basis, *, is_timed: bool = False) -> Wait | None:
    if not awaited:
        return None
    reason = "the end of a child process" if awaited[0].is_main else "its own threads"
    return Wait(
        awaited, reason, basis=basis, needs_all=False, is_timed=is_timed, is_demanding=False
    )
