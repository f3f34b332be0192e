"""A thread that waits for a child process to end, or for its output."""

from __future__ import annotations

from hangscope import frames as known
from hangscope.analyzers.graph import Wait
from hangscope.analyzers.job import GONE, Actor

_POOL_RESULT = known.FramePattern("multiprocessing/pool.py", "get", "wait", "next", "join")


def child_wait(actor: Actor) -> Wait | None:
    job = actor.job
    children = [child for child in job.children(actor.process) if child.state not in GONE]
    if actor.is_in(_POOL_RESULT):
        mains = [job.main(child) for child in job.descendants(actor.process)]
        busy = [main for main in mains if main.motion.is_work or not main.is_alive]
        return Wait(busy, "a result from its Pool", is_certain=False) if busy else None
    if not (actor.is_in(known.PROCESS_JOIN, known.SUBPROCESS_WAIT) or actor.syscall == "wait4"):
        return None
    wanted = {frame.integer("pid") for frame in known.blocking_frames(actor.frames)}
    if actor.thread.syscall and actor.syscall == "wait4":
        wanted.add(actor.thread.syscall.argument)
    named = [child for child in children if (child.inner_pid or child.pid) in wanted]
    awaited = [job.main(child) for child in named or children]
    return Wait(awaited, "the end of a child process", len(awaited) == 1) if awaited else None
