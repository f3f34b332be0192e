"""What the kernel and native stacks show of a wait: that nothing can wake it, and how it began."""

from __future__ import annotations

import re
from collections.abc import Iterator

from hangscope.analyzers import idling, libraries, wording
from hangscope.analyzers.activity import activity_of
from hangscope.analyzers.graph import DeadEnd, WaitGraph
from hangscope.analyzers.liveness import Basis
from hangscope.analyzers.motion import Motion
from hangscope.analyzers.thread import GONE, ThreadNode
from hangscope.model.capture import Process
from hangscope.patterns import FramePattern, bare_name

_COLLECTOR = re.compile(r"gc_collect|collect_with_callback|_?PyGC_Collect|_Py_RunGC")
_SIGNAL = re.compile(r"_?PyErr_CheckSignals")
_WEAK_FINALIZER = FramePattern("weakref.py", "__call__")


def is_dormant(thread: ThreadNode) -> bool:
    """Return whether each thread of its process sleeps until another of them wakes it."""
    job, process = thread.job, thread.process

    def sleeps(other: ThreadNode) -> bool:
        call = other.record.syscall
        is_private = call is not None and (call.is_private or call.joins is not None)
        return is_private and other.wakes_in is None and other.motion is Motion.BLOCKED

    def work_out() -> bool:
        return all(sleeps(other) for other in job.threads(process) if not other.record.task)

    return sleeps(thread) and job.remembered((is_dormant, id(process)), work_out)


def nobody_left(thread: ThreadNode, graph: WaitGraph) -> DeadEnd | None:
    """Return a dead end for a wait in a process that only a signal could wake, if none is meant."""
    if not (thread.frames and is_dormant(thread)) or idling.only_stays_alive(thread):
        return None
    if thread.is_in(*thread.job.rules.idle_frames) or _expects_signals(thread.process):
        return None
    # A signal's handler can end a wait of Python's, and a child may be meant to send one.
    children = (c for c in thread.job.children(thread.process) if c.state not in GONE)
    may_be_signalled = thread.process.handles_termination or any(children)
    is_native = not (thread.record.handoff or thread.record.lock)
    return DeadEnd(Basis.INFERRED) if is_native or not may_be_signalled else None


def _expects_signals(process: Process) -> bool:
    return process.handles_alarm or process.has_timers or process.handles_user_signals


def finalizer_of(thread: ThreadNode) -> str | None:
    """Return the innermost finalizer that a thread is in, be it Python's or an extension's."""
    native = [f.symbol for f in libraries.innermost_native(thread) if "__dealloc__" in f.symbol]
    python = [
        frame.function
        for frame in thread.frames
        if bare_name(frame) == "__del__" or _WEAK_FINALIZER.matches(frame)
    ]
    return next(reversed([*python, *native]), None)


def is_collecting(thread: ThreadNode) -> bool:
    return thread.native.has(_COLLECTOR)


def interruption_of(thread: ThreadNode) -> str | None:
    """Say what has interrupted a thread's own work, and made it wait, if anything has."""
    finalizer = finalizer_of(thread)
    if is_collecting(thread):
        return f"{finalizer or 'a finalizer'}, run by the garbage collector"
    if finalizer:
        return f"the finalizer {finalizer}"
    return "a signal's handler" if thread.native.has(_SIGNAL) else None


def notes(thread: ThreadNode) -> Iterator[str]:
    who, call = wording.thread_name(thread, with_owner=False), thread.record.syscall
    if interruption := interruption_of(thread):
        yield f"{who} waits in {interruption}; the code above that was only interrupted"
    if call and call.joins and (joined := thread.job.thread(thread.process, call.joins)):
        name = f"{joined.record.name} ({joined.record.tid})"
        yield f"{who} waits for the end of thread {name}, which is {activity_of(joined)}"
    elif is_dormant(thread) and libraries.foreign(libraries.innermost_native(thread)):
        count = len(thread.process.threads)
        others = "it has no other" if count == 1 else f"all {count} are in such waits"
        yield f"only a thread of its own process can wake {who}, and {others}"
