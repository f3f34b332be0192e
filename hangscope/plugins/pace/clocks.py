"""How the hosts' clocks differ. A clock that is ahead looks just like a rank that is late."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from itertools import pairwise
from math import inf, isnan
from statistics import fmean, median
from typing import NamedTuple

from hangscope.analyzers.calls import SYNCHRONISING
from hangscope.plugins.pace.tracks import Series, Track


class Clocks(NamedTuple):
    offsets: dict[Hashable, float]  # of all that fit the records, those that make no host late
    may_agree: bool


def align(tracks: Sequence[Track], meetings: Sequence[Series]) -> Clocks:
    """Estimate each clock's offset, by comparing it with a clock with which it shares a group."""
    if len({track.clock for track in tracks}) == 1:
        return Clocks({}, True)
    links: dict[Hashable, list[dict[Hashable, Series]]] = defaultdict(list)
    for series in sorted(meetings, key=lambda series: -len(series.indices[0])):
        sides: dict[Hashable, Series] = defaultdict(lambda: Series([], []))
        for track, indices in zip(series.tracks, series.indices, strict=True):
            sides[track.clock].tracks.append(track)
            sides[track.clock].indices.append(indices)
        for clock in sides:
            links[clock].append(sides)
    offsets: dict[Hashable, float] = {}
    may_agree, used = True, set[int]()
    for start in links:
        order = [] if start in offsets else [start]
        offsets.setdefault(start, 0.0)
        for known in order:
            for sides in (sides for sides in links[known] if id(sides) not in used):
                used.add(id(sides))
                reference = _Side(sides[known])
                for clock in [clock for clock in sides if clock not in offsets]:
                    lowest, highest, likeliest = _difference(_Side(sides[clock]), reference)
                    may_agree &= lowest <= 0 <= highest
                    offsets[clock] = offsets[known] + min(max(likeliest, lowest), highest)
                    order.append(clock)
    return Clocks(offsets, may_agree)


class _Side:
    """The operations of a series, as the ranks on one clock recorded them."""

    def __init__(self, series: Series) -> None:
        track, indices = series.tracks[0], series.indices[0]
        issued = series.columns("issued")
        self.first = list(map(min, *issued)) if len(issued) > 1 else issued[0]
        self.completed = [track.completed[index] for index in indices]
        self.lag, self.notices_late = track.history.lag, track.notices_late
        kinds = track.history.kinds
        self.is_shared = [kinds[track.kinds[index]].name in SYNCHRONISING for index in indices]
        self.is_queued = track.is_queued[track.kinds[indices[0]]]
        self.blocks = [not kinds[track.kinds[index]].is_bucket for index in indices]
        self.kinds = [track.kinds[index] for index in indices]


def _difference(side: _Side, reference: _Side) -> tuple[float, float, float]:
    """Return the least, the most and the likeliest seconds by which `side`'s clock is ahead."""
    ours, theirs = side.first, reference.first
    # Operations that closely follow the one before leave least room for a rank to be late.
    gaps = [a + b - c - d for (c, d), (a, b) in pairwise(zip(ours, theirs, strict=True))]
    shortest = sorted(range(len(gaps)), key=gaps.__getitem__)[: len(gaps) // 3 + 1]
    short, usual = gaps[shortest[len(shortest) // 3]], median(gaps)
    if usual > 1.05 * short:
        shortest = [index for index in shortest if gaps[index] < (short + usual) / 2] or shortest
    likeliest = fmean(ours[index + 1] - theirs[index + 1] for index in shortest)
    ends = zip(side.completed, reference.completed, side.is_shared, strict=True)
    if differences := [a - b for a, b, is_shared in ends if is_shared and not isnan(a - b)]:
        # Ranks leave a collective together. The lag in noticing that evens out over many.
        doubt = max(side.lag, reference.lag) * max(len(differences) ** -0.5 / 2, 0.1)
        if side.notices_late or reference.notices_late:
            doubt = max(doubt, min(usual / 2, 1.0))
        return median(differences) - doubt, median(differences) + doubt, likeliest
    # Nobody issues an operation before all have issued the one in which it was held.
    held = [
        index
        for index in range(len(gaps))
        if side.is_shared[index] and not side.is_queued
        if side.blocks[index] or side.kinds[index] == side.kinds[0] == side.kinds[index + 1]
    ]
    lowest = max((ours[index] - theirs[index + 1] for index in held), default=-inf)
    highest = min((ours[index + 1] - theirs[index] for index in held), default=inf)
    if lowest <= highest and held:
        return lowest, highest, likeliest
    longest = max(gaps) / 2
    return likeliest - longest, likeliest + longest, likeliest
