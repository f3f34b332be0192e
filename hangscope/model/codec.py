"""Records as JSON, in a bundle's files and between hosts."""

from __future__ import annotations

from functools import cache
from typing import Any, TypeVar

import msgspec

from hangscope.model.ranks import RankSet

DAMAGE = (msgspec.DecodeError, UnicodeError, RecursionError)
Stored = TypeVar("Stored")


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
def decoder(kind: type) -> msgspec.json.Decoder[Any]:
    return msgspec.json.Decoder(kind, dec_hook=_from_json)


def to_builtins(value: object) -> Any:
    return msgspec.to_builtins(value, enc_hook=_to_json)


def convert(builtins: Any, kind: type[Stored]) -> Stored:
    """Convert plain JSON values to `kind`. Raises ValueError."""
    return msgspec.convert(builtins, kind, dec_hook=_from_json)


def decode(data: bytes | msgspec.Raw, kind: type[Stored]) -> Stored:
    """Decode JSON as `kind`. Raises one of `DAMAGE`."""
    record: Stored = decoder(kind).decode(data)  # type: ignore[arg-type]
    return record
