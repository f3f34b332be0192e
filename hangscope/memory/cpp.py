"""The containers of libstdc++ and c10, in another program's memory. All raise Unreadable."""

from __future__ import annotations

import struct
from typing import NamedTuple

from hangscope.memory.reader import Memory, Unreadable

# The size of a std::string. Before C++11's ABI it was a pointer, with the length before the text.
STRING_SIZES = (32, 8)
_LONGEST_STRING, _MOST_BYTES = 512, 1 << 16


class Struct(NamedTuple):
    """A copy of a C++ struct.

    Its address is kept, since its short strings and small vectors point into the struct itself.
    """

    memory: Memory
    address: int
    data: bytes

    def number(self, offset: int, form: str = "Q") -> int:
        try:
            value: int = struct.unpack_from(f"={form}", self.data, offset)[0]
        except struct.error as error:
            raise Unreadable from error
        return value

    def flag(self, offset: int) -> bool:
        if (value := self.number(offset, "B")) > 1:
            raise Unreadable
        return bool(value)

    def optional(self, offset: int) -> int | None:
        return self.number(offset, "q") if self.flag(offset + 8) else None

    def string(self, offset: int, size: int) -> str:
        start = self.number(offset)
        length = self.number(offset + 8) if size > 8 else self.memory.word(start - 24)
        if length > _LONGEST_STRING or (text := self._at(start, length + 1))[-1]:
            raise Unreadable
        return text[:-1].decode(errors="replace")

    def vector(self, offset: int) -> bytes:
        start, stop, limit = (self.number(offset + 8 * index) for index in range(3))
        if not start <= stop <= limit:
            raise Unreadable
        return self._at(start, stop - start)

    def small_vector(self, offset: int, form: str) -> list[int]:
        length, capacity = self.number(offset + 8, "I"), self.number(offset + 12, "I")
        if not length <= capacity > 0:
            raise Unreadable
        items = self._at(self.number(offset), length * struct.calcsize(form))
        return list(struct.unpack(f"={length}{form}", items))

    def _at(self, address: int, size: int) -> bytes:
        if size > _MOST_BYTES:
            raise Unreadable
        if 0 <= (offset := address - self.address) <= len(self.data) - size:
            return self.data[offset : offset + size]
        return self.memory.read(address, size) if size else b""
