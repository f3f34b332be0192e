"""Messages as short lines of text, which pass through any transport and stand out from a banner."""

from __future__ import annotations

import base64
import re
import zlib
from typing import Any

from msgspec import Struct

from hangscope.model import codec

_MARK = b"@hangscope"
_LINE = re.compile(re.escape(_MARK) + rb"([+.])([\w=-]*)")
_LONGEST_LINE = 900  # Slurm cuts lines at 1,024 bytes, and may put another task's between
_LARGEST_MESSAGE = 256 << 20


class Garbled(Exception):
    pass


def pack(message: Struct) -> bytes:
    """Encode a message as one word, with nothing in it that a shell would act on."""
    return base64.urlsafe_b64encode(zlib.compress(codec.encode(message)))


def unpack(word: bytes, kind: Any) -> Any:
    try:
        inflater = zlib.decompressobj()
        text = inflater.decompress(base64.urlsafe_b64decode(word), _LARGEST_MESSAGE)
        if not inflater.eof:
            raise Garbled("it is cut short, or too large")
        return codec.decode(text, kind)
    except (ValueError, zlib.error, *codec.DAMAGE) as error:
        raise Garbled(str(error)) from None


def lines(message: Struct) -> bytes:
    word = pack(message)
    pieces = [word[at : at + _LONGEST_LINE] for at in range(0, len(word), _LONGEST_LINE)]
    return b"".join(
        [*(_MARK + b"+" + piece + b"\n" for piece in pieces[:-1]), _MARK, b".", pieces[-1], b"\n"]
    )


def is_ours(line: bytes) -> bool:
    return _LINE.search(line) is not None


class Reader:
    """Puts one sender's messages together again."""

    def __init__(self, kind: Any) -> None:
        self._kind = kind
        self._word = bytearray()

    def feed(self, line: bytes) -> Any:
        """Take in a line, and return the message that it completes, if any. May raise Garbled."""
        if (found := _LINE.search(line)) is None:
            return None
        self._word += found[2]
        if found[1] == b"+" and len(self._word) < _LARGEST_MESSAGE:
            return None
        word, self._word = bytes(self._word), bytearray()
        return unpack(word, self._kind)
