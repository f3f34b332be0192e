"""Telling that a program is over, while its process is not."""

from __future__ import annotations

from hangscope.analyzers.thread import ThreadNode
from hangscope.frames import is_past_python
from hangscope.patterns import FramePattern

THREADS_SHUTDOWN = FramePattern("threading.py", "_shutdown")
_EXIT_FUNCTION = FramePattern("multiprocessing/util.py", "_exit_function")
_ENTRY_POINTS = ("<module>", "_run_module_as_main", "interactive_console")


def is_exiting(thread: ThreadNode) -> bool:
    """Whether this is the main thread of a Python program that is shutting down.

    An atexit handler or a finalizer shows as a stack with no program under it.
    """
    if not (thread.is_main and thread.process.is_python) or thread.process.crash:
        return False
    if not thread.frames:
        return not thread.is_recorded and is_past_python(thread.record.native)
    # Not so in a greenlet, the fork of a thread, a program that embeds Python, or its start-up.
    outermost, process = thread.frames[0], thread.process
    has_no_program = outermost.function not in _ENTRY_POINTS and not (
        process.is_in_program or process.is_fork or outermost.file.startswith("<frozen")
    )
    has_no_program &= not any(
        task.frames[0].function in _ENTRY_POINTS for task in thread.tasks if task.frames
    )
    is_leaving = thread.stack.has(THREADS_SHUTDOWN) or thread.stack.has(_EXIT_FUNCTION)
    return is_leaving or (has_no_program and any("python" in w for w in process.command[:1]))
