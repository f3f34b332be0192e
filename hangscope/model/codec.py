"""Records as JSON, in a bundle's files and between hosts."""

from __future__ import annotations

from functools import cache, lru_cache
from typing import Any, TypeVar

import msgspec
from msgspec.structs import astuple

from hangscope.model.capture import Capture, Frame, NativeFrame, Process, Thread
from hangscope.model.ranks import RankSet

DAMAGE = (msgspec.DecodeError, UnicodeError, RecursionError)
Stored = TypeVar("Stored")

_NONE = msgspec.Raw(b"[]")
_REMEMBERED_STACKS = 4096


def _to_json(value: object) -> str:
    if isinstance(value, RankSet):
        return str(value)
    raise NotImplementedError


def _from_json(kind: type, value: Any) -> RankSet:
    if kind is RankSet and isinstance(value, str):
        return RankSet.parse(value)
    raise TypeError("expected ranks such as 0-3,7")


encode = msgspec.json.Encoder(enc_hook=_to_json).encode


@cache
def _decoder(kind: type) -> msgspec.json.Decoder[Any]:
    return msgspec.json.Decoder(kind, dec_hook=_from_json)


def decode(data: bytes | msgspec.Raw, kind: type[Stored]) -> Stored:
    """Raises one of `DAMAGE`."""
    record: Stored = _decoder(kind).decode(data)  # type: ignore[arg-type]
    return record


class _UnreadThread(Thread):
    stacks: msgspec.Raw = _NONE  # type: ignore[assignment]
    native: msgspec.Raw = _NONE  # type: ignore[assignment]

    def __post_init__(self) -> None:
        """It is checked when it becomes a Thread."""


class _UnreadProcess(Process):
    threads: list[_UnreadThread] = []  # type: ignore[assignment]


class UnreadCapture(Capture):
    processes: list[msgspec.Raw] = []  # type: ignore[assignment]


class ProcessDecoder:
    """Ranks have mostly the same stacks. Decoding and keeping each once is what fits 16,000."""

    def __init__(self) -> None:
        remembering = lru_cache(_REMEMBERED_STACKS)
        self._stacks = remembering(_decoder(list[list[Frame]]).decode)
        self._native = remembering(_decoder(list[NativeFrame]).decode)

    def __call__(self, data: bytes | msgspec.Raw) -> Process:
        """Raises one of `DAMAGE`."""
        unread = decode(data, _UnreadProcess)
        for thread in unread.threads:
            thread.stacks = self._stacks(bytes(thread.stacks))
            thread.native = self._native(bytes(thread.native))
        process = Process(*astuple(unread))
        try:
            process.threads = [Thread(*astuple(thread)) for thread in unread.threads]
        except ValueError as error:
            raise msgspec.ValidationError(str(error)) from None
        return process

    def capture(self, unread: Capture) -> Capture:
        """Of an UnreadCapture. Raises one of `DAMAGE`."""
        assert isinstance(unread, UnreadCapture)
        return Capture(unread.hosts, list(map(self, unread.processes)), unread.log, unread.gaps)
