"""Passing on a signal only if the job did not get it too.

The job shares the supervisor's process group, so that the terminal treats it as its own. A signal
for the whole group, or from a scheduler for every process, must then not be sent a second time.
The kernel does not say how a signal was addressed, so an idle bystander in the group shows it.
"""

from __future__ import annotations

import contextlib
import signal
import subprocess
from functools import partial

from hangscope.system import procfs
from hangscope.watchdog.channel import wait_for

_SPREAD_SECONDS = 0.05  # a scheduler signals one process after another


class Bystander:
    """An idle process in the job's group, which shows whether a signal went to the whole group.

    Start it with all signals blocked: they then stay pending, where /proc shows them.
    """

    def __init__(self) -> None:
        self._process = _start()
        self._untaken: set[int] = set()  # signals that an earlier bystander got, still pending here

    @property
    def pid(self) -> int | None:
        return self._process.pid if self._process else None

    def also_got(self, number: int) -> bool:
        """Return whether the bystander got this signal too, and if so replace it by a new one."""
        was_seen = number in self._untaken
        self._untaken.discard(number)
        if not (was_seen or wait_for(partial(self._is_pending, number), _SPREAD_SECONDS)):
            return False
        # Only a new process has no signal pending. It starts first, so that none is missed.
        successor = _start()
        self._untaken.update(filter(self._is_pending, signal.sigpending()))
        self.close()
        self._process = successor
        return True

    def _is_pending(self, number: int) -> bool:
        return number in procfs.signals(self.pid or 0, "ShdPnd")

    def close(self) -> None:
        if self._process:
            self._process.kill()
            self._process.communicate()
            self._process = None


def _start() -> subprocess.Popen[bytes] | None:
    """Start a `cat`, which ends by itself however the supervisor ends. Return None on failure."""
    with contextlib.suppress(OSError):
        silent = subprocess.DEVNULL
        return subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=silent, stderr=silent)
    return None
