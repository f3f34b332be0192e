"""Slow work, done beside the screen so that keys still answer."""

from __future__ import annotations

import os
import threading
import traceback
from collections.abc import Callable

from hangscope.errors import HangscopeError, own_fault
from hangscope.tui.session import Progress

_PATIENCE = 30.0  # seconds


class _Abandoned(BaseException):
    """Unwinds the work like an interrupt, so that a capture ends its helpers."""


class Errands:
    """Runs slow work on a thread, one piece at a time. The callbacks run on that thread."""

    def __init__(self, say: Progress, fail: Callable[[HangscopeError], object]) -> None:
        self._say, self._fail = say, fail
        self._thread: threading.Thread | None = None
        self._is_abandoned = self.is_busy = self._must_unwind = False

    def start(self, work: Callable[[Progress], object], *, must_unwind: bool = False) -> None:
        """Run `work` on a new thread.

        Set `must_unwind` if it touches a job, so that `finish` waits until it has let go.
        """
        self.is_busy, self._must_unwind = True, must_unwind
        self._thread = threading.Thread(target=self._run, args=(work,), daemon=True)
        self._thread.start()

    def finish(self) -> None:
        self._is_abandoned = True
        if self._thread and self._must_unwind:
            self._thread.join(_PATIENCE)

    def _progress(self, text: str) -> None:
        if self._is_abandoned:
            raise _Abandoned
        self._say(f"{text}…")

    def _run(self, work: Callable[[Progress], object]) -> None:
        try:
            work(self._progress)
        except _Abandoned:
            pass
        except HangscopeError as error:
            self._fail(error)
        except OSError as error:
            self._fail(HangscopeError(str(error)))
        except Exception as error:
            fault = own_fault(error)
            if os.environ.get("HANGSCOPE_DEBUG"):
                fault.remedy = traceback.format_exc()
            self._fail(fault)
