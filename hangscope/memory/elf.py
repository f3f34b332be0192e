"""Looking up an exported symbol of a 64-bit library, through its hash table.

pyelftools parses the whole table for each lookup, which takes a third of a collector's time.
"""

from __future__ import annotations

import contextlib
import os
import struct
from collections.abc import Iterator
from typing import NamedTuple

_MAGIC = b"\x7fELF\2"
_PT_LOAD, _SHT_GNU_HASH = 1, 0x6FFFFFF6
_SECTION, _SYMBOL = "=4xI16xQ8xI", "=I2xHQ"
_SYMBOL_SIZE = 24


class Segment(NamedTuple):
    offset: int
    address: int
    file_size: int
    size: int


class Elf:
    """An open 64-bit ELF file. Methods raise OSError, also if the file is no such thing."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        if os.pread(descriptor, len(_MAGIC), 0) != _MAGIC:
            raise OSError("not a 64-bit ELF file")
        segments, sections, *sizes = self._unpack("=QQ6x4H", 32)
        self._sections = range(sections, sections + sizes[2] * sizes[3], sizes[2] or 1)
        starts = range(segments, segments + sizes[0] * sizes[1], sizes[0] or 1)
        listed = (self._unpack("=I4xQQ8xQQ", start) for start in starts)
        self.segments = [Segment(*rest) for kind, *rest in listed if kind == _PT_LOAD]
        if not self.segments:
            raise OSError("nothing of it is loaded")

    def _unpack(self, form: str, offset: int) -> tuple[int, ...]:
        try:
            return struct.unpack(form, os.pread(self._descriptor, struct.calcsize(form), offset))
        except (struct.error, OverflowError) as error:
            raise OSError("it is cut short") from error

    @property
    def origin(self) -> int:
        """The address that the file's first byte has, before it is relocated."""
        return self.segments[0].address - self.segments[0].offset

    def symbol(self, name: str) -> int | None:
        """Return an exported symbol's offset from `origin`, or None if it is not found."""
        sections = (self._unpack(_SECTION, start) for start in self._sections)
        _, table, link = next((s for s in sections if s[0] == _SHT_GNU_HASH), (0, 0, 0))
        if not 0 < link < len(self._sections):
            return None
        _, symbols, link = self._unpack(_SECTION, self._sections[link])
        _, names, _ = self._unpack(_SECTION, self._sections.start + link * self._sections.step)
        wanted = name.encode() + b"\0"
        for index in self._candidates(table, name):
            start, section, value = self._unpack(_SYMBOL, symbols + index * _SYMBOL_SIZE)
            if section and os.pread(self._descriptor, len(wanted), names + start) == wanted:
                return value - self.origin
        return None

    def _candidates(self, table: int, name: str) -> Iterator[int]:
        hashed = 5381
        for byte in name.encode():
            hashed = (hashed * 33 + byte) & 0xFFFFFFFF
        count, first, filter_words = self._unpack("=3I", table)
        buckets = table + 16 + 8 * filter_words
        (index,) = self._unpack("=I", buckets + 4 * (hashed % count)) if count else (0,)
        while index >= max(first, 1):
            (entry,) = self._unpack("=I", buckets + 4 * (count + index - first))
            if entry | 1 == hashed | 1:
                yield index
            index = 0 if entry & 1 else index + 1  # the lowest bit ends a chain


@contextlib.contextmanager
def open_elf(path: str) -> Iterator[Elf]:
    with open(path, "rb", buffering=0) as file:
        yield Elf(file.fileno())
