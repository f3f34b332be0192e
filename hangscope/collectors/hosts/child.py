"""The local programs through which a transport reaches its hosts."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from queue import SimpleQueue
from typing import IO

from hangscope.collectors.hosts.transport import PARTING_SECONDS

_LONGEST_LINE = 1 << 16


class Child:
    """A local program, such as srun, that stands for the command on one host or more."""

    def __init__(
        self,
        command: Sequence[str],
        on_line: Callable[[bytes], None],
        on_end: Callable[[int], None],
        environment: Mapping[str, str] | None = None,
        folder: Path | None = None,
    ) -> None:
        # It gets its own session, so that Ctrl+C reaches only us and we can end it in order.
        self._process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=environment,
            cwd=folder,
            start_new_session=True,
        )
        self._input: SimpleQueue[bytes] = SimpleQueue()
        threading.Thread(target=self._write, daemon=True).start()
        threading.Thread(target=self._follow, args=(on_line, on_end), daemon=True).start()

    def tell(self, lines: bytes) -> None:
        """Queue `lines` for the program's input. Empty bytes close that input."""
        self._input.put(lines)

    def _write(self) -> None:
        assert self._process.stdin
        with contextlib.suppress(OSError), self._process.stdin as pipe:
            while lines := self._input.get():
                pipe.write(lines)
                pipe.flush()

    def _follow(self, on_line: Callable[[bytes], None], on_end: Callable[[int], None]) -> None:
        def read(pipe: IO[bytes]) -> None:
            with pipe:
                while line := pipe.readline(_LONGEST_LINE):
                    on_line(line)

        assert self._process.stdout
        errors = threading.Thread(target=read, args=(self._process.stderr,), daemon=True)
        errors.start()
        read(self._process.stdout)
        errors.join(1.0)
        on_end(self._process.wait())

    def succeeds_within(self, seconds: float) -> bool:
        if not self.has_ended_by(time.monotonic() + seconds):
            self.stop()
        return self._process.returncode == 0

    def has_ended_by(self, deadline: float) -> bool:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(max(0.0, deadline - time.monotonic()))
        return self._process.returncode is not None

    def stop(self, *, by_force: bool = False) -> None:
        """Stop the program and all that it has started, such as gcloud's ssh."""
        with contextlib.suppress(OSError):
            if sys.platform == "win32":
                self._process.kill()
            elif self._process.poll() is None:
                os.killpg(self._process.pid, signal.SIGKILL if by_force else signal.SIGTERM)


def end_all(children: Iterable[Child], patience: float = PARTING_SECONDS) -> None:
    """Close the children's input, wait up to `patience` seconds, and then stop them."""
    left = list(children)
    for child in left:
        child.tell(b"")
    for seconds, by_force in ((patience, False), (2.0, True), (1.0, True)):
        deadline = time.monotonic() + seconds
        left = [child for child in left if not child.has_ended_by(deadline)]
        for child in left:
            child.stop(by_force=by_force)
