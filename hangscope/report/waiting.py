"""The picture of ranks against time, in as many rows as there is room for."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

from hangscope.analyzers.wording import duration
from hangscope.model.diagnosis import Pace
from hangscope.model.ranks import RankSet

_MOST_AVERAGED = 64
_FAINTEST = 10  # percent: the darkest shade stands for no less, or noise would look like much


class Band(NamedTuple):
    """One row of the picture: some ranks, and how much they waited on average."""

    ranks: Sequence[int]
    cells: list[float]  # percent of the time, for each part of it
    waiting: float
    is_culprit: bool

    @property
    def name(self) -> str:
        return RankSet(self.ranks).phrase()


def bands(pace: Pace, ranks: Sequence[int], most: int) -> list[Band]:
    """Group ranks into about `most` rows or fewer, by averaging neighbours.

    Culprits are never averaged with other ranks, so one in 16,000 still shows.
    """
    runs = [list(run) for _, run in groupby(ranks, pace.culprits.__contains__)]
    if len(runs) > max(most // 2, 3) and len(ranks) > most:
        runs = [[r for r in ranks if (r in pace.culprits) == kind] for kind in (True, False)]
    size = max(1 << (len(ranks) // most).bit_length() >> 1, 1)
    while len(parts := [part for run in runs for part in _split(run, size)]) > max(most, len(runs)):
        size *= 2
    return [_band(pace, part) for part in parts]


def _split(run: list[int], size: int) -> list[list[int]]:
    return [list(part) for _, part in groupby(run, lambda rank: rank // size)]


def _band(pace: Pace, ranks: list[int]) -> Band:
    some = ranks[:: len(ranks) // _MOST_AVERAGED | 1]  # an odd step meets every local rank
    cells = [
        sum(column) / len(some) for column in zip(*map(pace.shares.__getitem__, some), strict=True)
    ]
    waiting = sum(map(pace.waiting.__getitem__, ranks)) / len(ranks)
    return Band(ranks, cells, waiting, ranks[0] in pace.culprits)


def darkest(shown: Sequence[Band]) -> float:
    """Return the percentage of waiting for which the darkest shade stands."""
    return max(_FAINTEST, *(max(band.cells) for band in shown))


def title(pace: Pace) -> str:
    return f"Waiting for others, over the last {duration(pace.seconds)}"
