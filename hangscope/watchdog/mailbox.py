"""The files through which the supervisors of one job talk, in the folder that they share.

    OUT/.calls/7/call        who calls, and why; making the folder decides who may
                 ID.coming   a supervisor has heard it
                 ID.part     its capture
                 decision    the caller's decision

Nothing here needs a lock, a link or a clock. Every method may raise OSError, and does so rather
than wait long.
"""

from __future__ import annotations

import contextlib
import functools
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

from msgspec import Struct, field

from hangscope.capturing.saving import FOLDER_SECONDS
from hangscope.collectors.hosts import wire
from hangscope.model.bundle import FORMAT, make_parent
from hangscope.model.capture import Capture, Trigger
from hangscope.system.deadline import in_folder
from hangscope.watchdog.decisions import Decision
from hangscope.watchdog.keeping import own_folder
from hangscope.watchdog.same_job import Share

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_KEPT_CALLS = 50


class CaptureRequest(Struct):
    share: Share
    trigger: Trigger
    is_look: bool  # only a check for whether to report or end the job; it pauses no process


class Part(Struct):
    # Named after its format, so that a part of another is refused and not read with facts missing.
    capture: Capture = field(name=f"capture_{FORMAT}")
    process_table: str


def _bounded(
    method: Callable[Concatenate[Mailbox, Arguments], Result],
) -> Callable[Concatenate[Mailbox, Arguments], Result]:
    def call(
        mailbox: Mailbox, /, *arguments: Arguments.args, **options: Arguments.kwargs
    ) -> Result:
        work = functools.partial(method, mailbox, *arguments, **options)
        return in_folder(mailbox.out, FOLDER_SECONDS, work)

    return call


class Mailbox:
    def __init__(self, out: Path) -> None:
        self.out = out

    @property
    def _folder(self) -> Path:
        """The folder that holds the calls. Each user has their own."""
        return own_folder(own_folder(self.out) / ".calls")

    @_bounded
    def numbers(self) -> set[int]:
        return {int(name) for name in _listing(self._folder) if name.isdecimal()}

    @_bounded
    def open(self, number: int, call: CaptureRequest) -> bool:
        """Create the call with this number. Return False if another supervisor was first."""
        make_parent(self._folder.parent)
        self._folder.mkdir(mode=0o700, exist_ok=True)
        try:
            (self._folder / str(number)).mkdir(mode=0o700)
        except FileExistsError:
            return False
        try:
            self.write(number, "call", call)
        except OSError:  # the others would wait for it
            shutil.rmtree(self._folder / str(number), ignore_errors=True)
            raise
        return True

    @_bounded
    def names(self, number: int) -> set[str]:
        return set(_listing(self._folder / str(number)))

    @_bounded
    def write(self, number: int, name: str, message: Struct | None = None) -> None:
        path = self._folder / str(number) / name
        partial = path.with_name(f"{name}.partial")
        partial.write_bytes(wire.pack(message) if message else b"")
        partial.replace(path)

    @_bounded
    def read(self, number: int, name: str, kind: Any) -> Any:
        """Return a call's message, or None if it is missing, damaged, or of another version."""
        with contextlib.suppress(FileNotFoundError, wire.Garbled):
            return wire.unpack((self._folder / str(number) / name).read_bytes(), kind)
        return None

    @_bounded
    def close(self, number: int, decision: Decision) -> None:
        """Publish the decision, and delete this call's parts and the oldest calls."""
        self.write(number, "decision", decision)
        for name in self.names(number) - {"call", "decision"}:
            (self._folder / str(number) / name).unlink(missing_ok=True)
        for old in self.numbers():
            if old <= number - _KEPT_CALLS:
                shutil.rmtree(self._folder / str(old), ignore_errors=True)


def _listing(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)
    except (FileNotFoundError, NotADirectoryError):
        # NFS remembers for a minute that a name is missing, unless its folder is opened anew.
        for parent in folder.parents:
            with contextlib.suppress(OSError):
                os.close(os.open(parent, os.O_RDONLY | os.O_DIRECTORY))
                break
        return []
