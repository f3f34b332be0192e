"""Python stacks that are too deep for py-spy, from pystack, which keeps their inner end."""

from __future__ import annotations

import contextlib
import json
import subprocess
import threading

import msgspec

from hangscope.collectors.live.pyspy import DEADLINE, SpyError
from hangscope.collectors.spy_format import SpyThread
from hangscope.isolation import python_command
from hangscope.memory.frames import has_stack_deeper_than
from hangscope.memory.objects import Interpreter
from hangscope.memory.reader import Unreadable
from hangscope.model.capture import Gap
from hangscope.plugins.threads.read import started_threads
from hangscope.system.helpers import Helpers, end

# Beyond this py-spy 0.4 takes the frames for garbage, and says that it finds no interpreter.
_SPY_LIMIT = 4096
_KEPT_FRAMES = 1000
_READER_STACK = 512 << 20  # pystack recurses once for each frame, and 8 MB hold about 4,000
GAP = Gap(
    f"a stack is over {_SPY_LIMIT} frames deep, so only the innermost {_KEPT_FRAMES} were read",
    "if that depth is not meant, look for a recursion that does not end",
)


def is_too_deep(python: Interpreter | None) -> bool:
    with contextlib.suppress(Unreadable):
        return python is not None and has_stack_deeper_than(python, _SPY_LIMIT)
    return False


def dump(pid: int, python: Interpreter, helpers: Helpers) -> list[SpyThread]:
    """Read the Python stacks with pystack, without variables or a pause. Raises SpyError."""
    try:
        reader = helpers.start(python_command(__name__, pid))
        try:
            threads = msgspec.json.decode(
                reader.communicate(timeout=DEADLINE)[0], type=list[SpyThread]
            )
        finally:
            end(reader)
    except (OSError, subprocess.TimeoutExpired, msgspec.DecodeError) as error:
        raise SpyError(f"a stack is over {_SPY_LIMIT} frames deep") from error
    known = started_threads(python)
    for thread in threads:
        if started := known.get(thread.os_thread_id or 0):
            thread.thread_id, thread.thread_name = started.ident, started.name
    return threads


def main(pid: str) -> None:
    threading.stack_size(_READER_STACK)
    threading.Thread(target=_print_stacks, args=[int(pid)]).start()


def _print_stacks(pid: int) -> None:
    from pystack.engine import get_process_threads

    threads = [
        {
            "thread_id": thread.tid,
            "os_thread_id": thread.tid,
            "owns_gil": thread.holds_the_gil > 0,
            "frames": [
                {"name": code.scope, "filename": code.filename, "line": code.location.lineno}
                for code in [frame.code for frame in thread.frames][::-1][:_KEPT_FRAMES]
            ],
        }
        for thread in get_process_threads(pid, stop_process=False)
    ]
    print(json.dumps(threads))
