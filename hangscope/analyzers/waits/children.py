"""A thread that waits for a child process to end."""

from __future__ import annotations

from hangscope import frames as known
from hangscope.analyzers.actor import GONE, Actor
from hangscope.analyzers.graph import Wait
from hangscope.analyzers.motion import Motion
from hangscope.analyzers.waits.workers import is_helper
from hangscope.patterns import FramePattern

_SPAWN_JOIN = FramePattern("torch/multiprocessing/spawn.py", "join")


def child_wait(actor: Actor) -> Wait | None:
    job = actor.job
    is_joining = actor.is_in(known.PROCESS_JOIN, known.SUBPROCESS_WAIT, _SPAWN_JOIN)
    if not (is_joining or actor.syscall in ("wait4", "waitid")):
        return None
    children = [
        child
        for child in job.descendants(actor.process)
        if child.state not in GONE and not is_helper(job.main(child))
    ]
    wanted = {frame.integer("pid") for frame in actor.stack.library}
    if actor.thread.syscall and actor.syscall == "wait4":
        wanted.add(actor.thread.syscall.argument)
    named = [child for child in children if (child.inner_pid or child.pid) in wanted]
    own = [child for child in children if child.parent == actor.process.pid]
    awaited = [job.main(child) for child in named or own or children]
    is_certain = len(awaited) == 1 and actor.motion is Motion.BLOCKED and actor.wakes_in is None
    return Wait(awaited, "the end of a child process", is_certain) if awaited else None
