"""One file to read, as a range of bytes: it may lie among others that were unpacked."""

from __future__ import annotations

import io
import os
from typing import IO, Any, NamedTuple

from hangscope.model.capture import Gap

_READING = os.O_RDONLY | getattr(os, "O_BINARY", 0)


class Source(NamedTuple):
    name: str  # for people, with `/` between folders; an archive counts as a folder
    path: str
    size: int
    start: int = 0
    modified: float = 0.0

    def open(self) -> IO[bytes]:
        return io.BufferedReader(_Range(self))

    def read(self, offset: int = 0, count: int | None = None) -> bytes:
        left = max(self.size - offset, 0)
        left = left if count is None else min(count, left)
        file = os.open(self.path, _READING)  # `open` takes twice as long, over 16,000 files
        try:
            if self.start + offset:
                os.lseek(file, self.start + offset, os.SEEK_SET)
            data = os.read(file, left)
            while len(data) < left and (more := os.read(file, left - len(data))):
                data += more
            return data
        finally:
            os.close(file)


class _Range(io.RawIOBase):
    def __init__(self, source: Source) -> None:
        self._source, self._offset = source, 0

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = 0) -> int:
        self._offset = max(0, offset + (0, self._offset, self._source.size)[whence])
        return self._offset

    def readinto(self, buffer: Any) -> int:
        data = self._source.read(self._offset, len(buffer))
        buffer[: len(data)] = data
        self._offset += len(data)
        return len(data)


def unreadable(name: str, error: OSError) -> Gap:
    return Gap(f"{name} cannot be read ({error.strerror})", "ask its owner for a copy")
