"""Ending every process of a job, wherever it has moved its process group or parent."""

from __future__ import annotations

import contextlib
import os
import signal
import time
from collections.abc import Callable, Collection

_FORCE_SECONDS = 5.0  # a process in D state may outlast even SIGKILL


def send(pids: Collection[int], *numbers: int) -> None:
    for pid in pids:
        for number in numbers:
            with contextlib.suppress(OSError):
                os.kill(pid, number)


def ask_to_end(pids: Collection[int]) -> None:
    send(pids, signal.SIGTERM, signal.SIGCONT)  # a stopped process must run to take it


def force_to_end(alive: Callable[[], Collection[int]]) -> None:
    """Send SIGKILL until no process is alive or time is up, since one can fork until it dies."""
    deadline = time.monotonic() + _FORCE_SECONDS
    while (pids := alive()) and time.monotonic() < deadline:
        send(pids, signal.SIGKILL)
        time.sleep(0.02)
