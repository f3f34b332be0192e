"""The ranks' histories, with each operation matched to its like on the other ranks."""

from __future__ import annotations

import bisect
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import isnan
from operator import itemgetter

from hangscope.model.capture import Process
from hangscope.model.timing import ROW, History

TRANSFERS = ("send", "recv", "transfer")
_AT_ONCE = 0.005  # seconds


class Track:
    """One rank's operations, as columns. Times are seconds from `origin`, by its own clock."""

    def __init__(self, process: Process, history: History, origin: float) -> None:
        self.process, self.history, self.rank = process, history, process.rank or 0
        rows = (row for row in ROW.iter_unpack(history.rows) if row[0] < len(history.kinds))
        kinds, numbers, issued, completed, durations = tuple(zip(*rows, strict=True)) or [()] * 5
        self.kinds: Sequence[int] = kinds
        self.numbers: Sequence[int] = numbers
        self.durations: Sequence[float] = durations
        shift = history.ended - origin
        self.issued = [at + shift for at in issued]
        self.completed = [at + shift for at in completed]
        groups = {group.name: group for group in process.groups}
        self.groups = [groups.get(kind.group) for kind in history.kinds]  # by kind
        self.is_queued = [bool(group and group.is_queued) for group in self.groups]

    @cached_property
    def notices_late(self) -> bool:
        """Whether the times of completion seem to have been recorded late.

        Since torch 2.15, NCCL's completions are noticed by the next call, or once a second.
        """
        pairs = zip(self.completed[-40:], self.issued[-40:][1:], strict=False)
        hits = [abs(end - then) < _AT_ONCE for end, then in pairs if not isnan(end)]
        return any(self.is_queued) and sum(hits) > len(hits) / 4

    @property
    def clock(self) -> Hashable:
        """The key of this track's clock: its host, or its rank, since a dump names no host."""
        return self.process.host or self.rank


@dataclass
class Series:
    """Operations in which the same ranks meet: for each rank, their indices in its track."""

    tracks: list[Track]
    indices: list[Sequence[int]]
    is_transfer: bool = False

    def columns(self, name: str) -> list[Sequence[float]]:
        pairs = zip(self.tracks, self.indices, strict=True)
        return [itemgetter(*indices)(getattr(track, name)) for track, indices in pairs]


def collectives(tracks: Sequence[Track]) -> Iterator[Series]:
    """Yield a series for each group, of the collectives that all its members have on record."""
    groups: dict[Hashable, dict[Track, dict[int, int]]] = defaultdict(dict)
    for track in tracks:
        kinds = track.history.kinds
        by_kind = [
            groups[group.key].setdefault(track, {}) if group and kind.name not in TRANSFERS else {}
            for kind, group in zip(kinds, track.groups, strict=True)
        ]
        for index, (kind, number) in enumerate(zip(track.kinds, track.numbers, strict=True)):
            by_kind[kind][number] = index
    for members in groups.values():
        first, *others = members.values()
        if others and len(numbers := sorted(set(first).intersection(*others))) > 1:
            yield Series(list(members), list(map(itemgetter(*numbers), members.values())))


def transfers(tracks: Sequence[Track], offsets: dict[Hashable, float]) -> Iterator[Series]:
    """Yield a series for each sender and receiver, with each send matched to its recv.

    No number ties the two together, but they end at about the same time.
    """
    ends: dict[Hashable, dict[Track, list[int]]] = defaultdict(dict)
    for track in tracks:
        by_kind: list[list[int]] = []
        for kind, group in zip(track.history.kinds, track.groups, strict=True):
            peer = group.global_rank(kind.peer) if group and kind.peer is not None else None
            way = (track.rank, peer) if kind.name == "send" else (peer, track.rank)
            by_kind.append([] if peer is None else ends[kind.group, way].setdefault(track, []))
        if any(kind.peer is not None for kind in track.history.kinds):
            for index, number in enumerate(track.kinds):
                by_kind[number].append(index)
    for pair in ends.values():
        if len(pair) == 2 and (series := _paired(pair, offsets)):
            yield series


def _paired(pair: dict[Track, list[int]], offsets: dict[Hashable, float]) -> Series | None:
    ours, theirs = (
        sorted(
            (track.completed[index] - offsets.get(track.clock, 0), place)
            for place, index in enumerate(indices)
            if not isnan(track.completed[index])
        )
        for track, indices in pair.items()
    )
    shifts: Counter[int] = Counter()
    for at, place in ours if theirs else ():
        after = bisect.bisect(theirs, (at, 0))
        _, nearest = min((abs(t - at), p) for t, p in theirs[max(after - 1, 0) : after + 1])
        shifts[nearest - place] += 1
    if not shifts:
        return None
    shift, (first, second) = shifts.most_common(1)[0][0], pair.values()
    first, second = first[max(-shift, 0) :], second[max(shift, 0) :]
    count = min(len(first), len(second))
    return (
        Series(list(pair), [first[:count], second[:count]], is_transfer=True) if count > 1 else None
    )
