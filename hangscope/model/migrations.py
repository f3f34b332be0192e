"""Bringing a capture of an earlier bundle format up to date."""

from __future__ import annotations

from hangscope.model.capture import Capture


def migrate(capture: Capture, version: int) -> None:
    """Harmless on a later format, since a bundle that lacks its manifest is taken for the first."""
    if version < 2:
        _from_format_1(capture)


def _from_format_1(capture: Capture) -> None:
    """It listed the future that a thread runs among those that it serves, as `runs KEY`."""
    threads = (t for process in capture.processes for t in process.threads if t.serves)
    for thread in threads:
        runs = [entry for entry in thread.serves if entry.startswith("runs ")]
        thread.serves = [entry for entry in thread.serves if entry not in runs]
        thread.runs = [*thread.runs, *(entry.removeprefix("runs ") for entry in runs)]
