"""Running the user's own command for an incident."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import threading
from collections.abc import Callable, Sequence
from pathlib import Path

from hangscope.collectors.redact import Redactor
from hangscope.isolation import callers_environment
from hangscope.model.diagnosis import Diagnosis
from hangscope.report.json_report import to_json
from hangscope.system.helpers import Helpers

NOTIFY_SECONDS = 30


class Notifier:
    """Commands run in the order of their events, and never hold up the watch."""

    def __init__(self, helpers: Helpers, say: Callable[[str], None]) -> None:
        self._helpers, self._say = helpers, say
        self._latest: threading.Thread | None = None

    def send(self, command: Sequence[str], diagnosis: Diagnosis, saved: Path | None) -> None:
        if command:
            arguments = self._latest, command, to_json(diagnosis), saved
            self._latest = threading.Thread(target=self._run, args=arguments, daemon=True)
            self._latest.start()

    def finish(self) -> None:
        if self._latest:
            self._latest.join(2 * NOTIFY_SECONDS + 2)

    def _run(
        self, before: threading.Thread | None, words: Sequence[str], report: str, saved: Path | None
    ) -> None:
        if before:
            before.join(NOTIFY_SECONDS)
        variables = callers_environment()
        variables["HANGSCOPE_BUNDLE"] = str(saved.absolute() if saved else "")
        try:
            command = self._helpers.start(words, variables)
        except OSError as error:
            self._say(f"the notify command did not start: {error.strerror}")
            return
        try:
            _, complaint = command.communicate(report.encode() + b"\n", NOTIFY_SECONDS)
        except subprocess.TimeoutExpired:
            with contextlib.suppress(OSError):
                os.killpg(command.pid, signal.SIGKILL)
            command.wait()
            self._say(f"the notify command was ended after {NOTIFY_SECONDS} s")
            return
        if command.returncode:
            last = complaint.decode(errors="replace").strip().rpartition("\n")[2]
            reason = Redactor().message(last)
            self._say(f"the notify command failed with code {command.returncode} {reason}".rstrip())
