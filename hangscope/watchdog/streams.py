"""The descriptors that the supervisor shares with the job, on which it must never wait."""

from __future__ import annotations

import contextlib
import io
import os
import queue
import select
import sys
import threading
from collections.abc import Iterator
from typing import Any

from hangscope.system import procfs

_STDERR = 2
_MOST_WAITING = 100  # texts; later ones are dropped
_DRAIN_SECONDS = 2.0


class _Outbox(io.RawIOBase):
    """Writes to standard error from a thread of its own. Text that cannot be written is lost."""

    def __init__(self) -> None:
        self._waiting: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._deliver, daemon=True)
        self._thread.start()

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return _STDERR

    def isatty(self) -> bool:
        return os.isatty(_STDERR)

    def write(self, data: Any) -> int:
        if self._waiting.qsize() < _MOST_WAITING:
            self._waiting.put(bytes(data))
        return len(data)

    def drain(self) -> None:
        self._waiting.put(None)
        self._thread.join(_DRAIN_SECONDS)

    def _deliver(self) -> None:
        while (data := self._waiting.get()) is not None:
            with contextlib.suppress(OSError):
                while data:
                    select.select([], [_STDERR], [])  # the job may have made it non-blocking
                    with contextlib.suppress(BlockingIOError):
                        data = data[os.write(_STDERR, data) :]


@contextlib.contextmanager
def unblockable_stderr() -> Iterator[None]:
    """From here on no write to `sys.stderr` waits or fails, be it on a full pipe or a full disk."""
    if sys.stderr is None:  # it was closed, and its number may be another file's by now
        yield
        return
    outbox: Any = _Outbox()
    sys.stderr = io.TextIOWrapper(
        outbox, sys.stderr.encoding, "backslashreplace", write_through=True
    )
    try:
        yield
    finally:
        outbox.drain()


def leave_to_job() -> None:
    """Let go of all that the job has inherited but standard error.

    Otherwise a pipe that the job closes would not end, nor a lock that it drops come free.
    """
    with open(os.devnull, "r+b") as nowhere:
        for descriptor in set(procfs.numbered("/proc/self/fd")) - {_STDERR}:
            with contextlib.suppress(OSError):  # that of the listing is closed already
                if os.get_inheritable(descriptor):
                    os.dup2(nowhere.fileno(), descriptor)
