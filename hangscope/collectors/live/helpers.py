"""The child processes of one capture, none of which may outlive it."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import threading
from collections.abc import Mapping, Sequence

_REAP_SECONDS = 2.0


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
        self, command: Sequence[str], variables: Mapping[str, str] | None = None
    ) -> subprocess.Popen[bytes]:
        # A debuginfod server would be asked for symbols while the job stands paused.
        environment = {
            **os.environ,
            "DEBUGINFOD_URLS": "",
            "RUST_BACKTRACE": "0",
            **(variables or {}),
        }
        with self._lock:
            if self._closed:
                raise OSError("the capture is over")
            # In a session of its own, Ctrl+Z cannot freeze a helper while it holds a process.
            helper = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                env=environment,
                start_new_session=True,
                preexec_fn=_unblock_signals if variables else None,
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


def _unblock_signals() -> None:
    """The supervisor blocks those that it relays, which the user's command must not inherit."""
    signal.pthread_sigmask(signal.SIG_SETMASK, [])


def end(helper: subprocess.Popen[bytes]) -> None:
    helper.kill()
    with contextlib.suppress(subprocess.TimeoutExpired):
        helper.wait(_REAP_SECONDS)
