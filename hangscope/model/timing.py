"""Where a rank's time goes. A large job has millions of rows, so they are packed."""

from __future__ import annotations

import struct
from typing import Literal

from msgspec import Struct

# One operation: its kind; its number in its group; when it was issued and seen to be complete, in
# seconds from `History.ended`; and for how long it ran on the GPU. What is not known is NaN.
ROW = struct.Struct("<HIfff")
# An `overlap` is work while an asynchronous collective is under way.
Occupation = Literal["work", "overlap", "loader", "garbage", "collective", "transfer"]


class Line(Struct, frozen=True, array_like=True, gc=False):
    file: str
    line: int
    function: str


class OperationKind(Struct, frozen=True, omit_defaults=True, gc=False):
    group: str
    name: str
    peer: int | None = None  # of a send or recv, as a rank within the group
    shape: int = 0  # the same for the same sizes and callers
    line: Line | None = None  # the user's, that issued it
    is_bucket: bool = False  # of gradients, for which nothing waits until the last is issued


class History(Struct, omit_defaults=True, gc=False):
    """A rank's latest operations, in the order of their issue."""

    kinds: list[OperationKind]
    rows: bytes
    ended: float  # when the last was issued, by its host's clock
    idle: float | None = None  # seconds from then until this was read or dumped
    lag: float = 0.0  # the longest that it takes for a completion to be seen

    def __post_init__(self) -> None:
        if len(self.rows) % ROW.size:
            raise ValueError("a history ends within a row")


class Spot(Struct, frozen=True, array_like=True, gc=False):
    line: Line  # the user's innermost
    occupation: Occupation


class Profile(Struct, omit_defaults=True, gc=False):
    """Where a rank's main thread was, at even intervals."""

    spots: list[Spot]
    ticks: bytes  # an index into `spots` for each; any other stands for none
    seconds: float
    starved: float = 0.0  # the share of that time in which it was ready to run, and had no core
