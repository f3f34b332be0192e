"""Starting the job as its caller would have.

This imports no third-party package, since one may be broken.
"""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import signal
import sys
from collections.abc import Callable, Sequence
from typing import NoReturn, TypeVar

from hangscope.isolation import caller_ignores, callers_environment
from hangscope.shell import advised

Started = TypeVar("Started")

_EXIT_NOT_EXECUTABLE, _EXIT_NOT_FOUND = 126, 127


def start_job(command: Sequence[str], start: Callable[[Sequence[str]], Started]) -> Started:
    """Start the command with `start`, as a shell would, and return the result.

    A script needs no #! line, and a failure to start exits with 126 or 127.
    """
    try:
        try:
            return start(command)
        except OSError as error:
            if error.errno != errno.ENOEXEC:
                raise
            return start(["sh", shutil.which(command[0]) or command[0], *command[1:]])
    except OSError as error:
        is_missing = error.errno == errno.ENOENT
        if command[0].endswith(".py"):
            remedy = "name the interpreter too: "
            remedy += advised("hangscope", "run", "--", "python", command[0])
        elif is_missing:
            remedy = "check the command's name, and that its environment is active"
        else:
            remedy = "check that it is a file which you may execute"
        _write(f"error: cannot start {command[0]}: {error.strerror}\nhelp: {remedy}")
        sys.exit(_EXIT_NOT_FOUND if is_missing else _EXIT_NOT_EXECUTABLE)


def restore_what_python_ignores() -> None:
    """Set SIGPIPE and SIGXFSZ as the caller had them, in the process about to become the job."""
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_IGN if caller_ignores(number) else signal.SIG_DFL)


def run_unwatched(command: Sequence[str], trouble: Exception) -> NoReturn:
    """Warn, and replace this process with the job, since the watchdog could not start.

    A place in a cluster's queue is worth more than a watchdog.
    """
    reason = f"{type(trouble).__name__}: {trouble}"
    _write(f"hangscope: the job runs unwatched ({reason}); `hangscope doctor` may say more")
    restore_what_python_ignores()
    environment = callers_environment()
    start_job(command, lambda words: os.execvpe(words[0], list(words), environment))
    sys.exit()


def _write(text: str) -> None:
    """Write a line to standard error, unbuffered.

    Python exits with 120 if it is left with buffered text that it cannot write.
    """
    with contextlib.suppress(OSError):
        os.write(2, os.fsencode(f"{text}\n"))
