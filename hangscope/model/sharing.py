"""Decoding the processes of a large job, so that what they have in common is kept once.

That is what fits 100,000 ranks in memory. So a decoded record's lists are never changed in place.
"""

from __future__ import annotations

from functools import lru_cache
from itertools import repeat
from sys import intern
from typing import Any

import msgspec
from msgspec.structs import astuple, fields

from hangscope.model.capture import Capture, Frame, NativeFrame, Operation, Process, Thread
from hangscope.model.codec import decode, decoder

_REMEMBERED_STACKS = 4096

# A Thread whose stacks are still text, and whose empty lists are those of all others.
_UnreadThread: Any = msgspec.defstruct(
    "_UnreadThread",
    [
        (field.name, msgspec.Raw, msgspec.Raw(b"[]"))
        if field.name in ("stacks", "native")
        else (field.name, field.type, msgspec.field(default_factory=repeat(empty()).__next__))
        for field in fields(Thread)
        if (empty := field.default_factory) in (list, dict) and callable(empty)
    ],
    bases=(Thread,),
    namespace={"__post_init__": lambda _: None},
)


class _UnreadProcess(Process):
    threads: list[_UnreadThread] = []


class UnreadCapture(Capture):
    processes: list[msgspec.Raw] = []  # type: ignore[assignment]


class ProcessDecoder:
    def __init__(self) -> None:
        remembering = lru_cache(_REMEMBERED_STACKS)
        self._stacks = remembering(decoder(list[list[Frame]]).decode)
        self._native = remembering(decoder(list[NativeFrame]).decode)
        self._operations: dict[tuple[int, str, bool], Operation] = {}
        self._previous = Process("", 0)

    def __call__(self, data: bytes | msgspec.Raw) -> Process:
        """Decode a process, which shares equal parts with earlier ones. Raises one of `DAMAGE`."""
        unread = decode(data, _UnreadProcess)
        for thread in unread.threads:
            thread.stacks = self._stacks(bytes(thread.stacks))
            thread.native = self._native(bytes(thread.native))
            thread.name = intern(thread.name)
            if call := thread.syscall:
                call.name = intern(call.name)
                call.kernel_function = call.kernel_function and intern(call.kernel_function)
        process = Process(*astuple(unread))
        try:
            process.threads = [Thread(*astuple(thread)) for thread in unread.threads]
        except ValueError as error:
            raise msgspec.ValidationError(str(error)) from None
        self._share_settings(process)
        for group in process.groups:
            for operation in group.operations:
                self._share_operation(operation)
        return process

    def _share_settings(self, process: Process) -> None:
        previous, self._previous = self._previous, process
        if process.command == previous.command:
            process.command = previous.command
        if process.versions == previous.versions:
            process.versions = previous.versions
        variables = process.environment
        variables.update(zip(variables, map(intern, variables.values()), strict=True))

    def _share_operation(self, own: Operation) -> None:
        known = self._operations.setdefault((own.number, own.name, own.is_done), own)
        own.name = known.name
        if own.frames == known.frames:
            own.frames = known.frames
        if own.sizes == known.sizes and own.dtypes == known.dtypes:
            own.sizes, own.dtypes = known.sizes, known.dtypes

    def capture(self, unread: Capture) -> Capture:
        """Decode the processes of an UnreadCapture. Raises one of `DAMAGE`."""
        assert isinstance(unread, UnreadCapture)
        return Capture(unread.hosts, list(map(self, unread.processes)), unread.log, unread.gaps)
