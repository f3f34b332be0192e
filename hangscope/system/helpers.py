"""The child processes of one capture, none of which may outlive it."""

from __future__ import annotations

import contextlib
import ctypes
import os
import resource
import signal
import subprocess
import threading
from collections.abc import Mapping, Sequence

_REAP_SECONDS = 2.0
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36


class Helpers:
    """Starts helpers from any thread, and kills those that are left when its block ends."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._started: list[subprocess.Popen[bytes]] = []
        self._closed = False

    @property
    def pids(self) -> list[int]:
        with self._lock:
            return [helper.pid for helper in self._started if helper.returncode is None]

    def start(
        self,
        command: Sequence[str],
        environment: Mapping[str, str] | None = None,
        link: int = subprocess.PIPE,
    ) -> subprocess.Popen[bytes]:
        """Start a helper in a session of its own. Raises OSError.

        `environment` is for a command of the user's. `link` is the helper's stdin and stdout.
        """
        with self._lock:
            if self._closed:
                raise OSError("the capture is over")
            # In a session of its own, Ctrl+Z cannot freeze a helper while it holds a process.
            helper = subprocess.Popen(
                command,
                stdin=link,
                stdout=link,
                stderr=subprocess.PIPE,
                env=environment or {**os.environ, "RUST_BACKTRACE": "0"},
                start_new_session=True,
            )
            self._started = [*(h for h in self._started if h.returncode is None), helper]
        return helper

    def __enter__(self) -> Helpers:
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._closed = True
        for helper in self._started:
            helper.kill()
        for helper in self._started:
            end(helper)


def end(helper: subprocess.Popen[bytes]) -> None:
    """Kill a helper, and wait briefly for it to exit."""
    helper.kill()
    with contextlib.suppress(subprocess.TimeoutExpired):
        helper.wait(_REAP_SECONDS)


def adopt_orphans() -> None:
    """From now on, a process below this one that loses its parent becomes this one's child."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def end_with_parent(parent: int) -> None:
    """Have the calling helper killed when `parent` ends, and exit now if it has ended already.

    Core dumps are turned off too, since writing one would prolong a pause.
    """
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if os.getppid() != parent:
        raise SystemExit
