"""The helper program that runs one `--notify` command.

It passes its input on, and answers with what went wrong, if anything. Then it stays as the parent
of what the command has left in the background. That would otherwise fall to the supervisor, which
could not tell it from the job's own orphans.
"""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from functools import partial

from hangscope.isolation import callers_environment
from hangscope.system.helpers import adopt_orphans

SECONDS = 30


def main(*words: str) -> None:
    adopt_orphans()
    os.write(1, os.fsencode(_run(words)) + b"\n")
    with contextlib.suppress(ChildProcessError):
        while True:
            os.wait()


def _run(words: Sequence[str]) -> str:
    # Files, since a pipe would break for a background process that outlives this one.
    with (
        open(os.memfd_create("report"), "w+b") as report,
        open(os.memfd_create("errors"), "rb") as errors,
    ):
        report.write(sys.stdin.buffer.read())
        report.seek(0)
        try:
            command = subprocess.Popen(
                words,
                stdin=report,
                stdout=subprocess.DEVNULL,
                stderr=errors,
                env=callers_environment(),
                start_new_session=True,
                preexec_fn=partial(signal.pthread_sigmask, signal.SIG_SETMASK, []),
            )
            if command.wait(SECONDS) == 0:
                return ""
        except OSError as error:
            return f"did not start: {error.strerror}"
        except subprocess.TimeoutExpired:
            os.killpg(command.pid, signal.SIGKILL)
            return f"was ended after {SECONDS} s"
        errors.seek(0)
        last_line = os.fsdecode(errors.read()).strip().rpartition("\n")[2]
        return f"failed with code {command.returncode} {last_line}"
