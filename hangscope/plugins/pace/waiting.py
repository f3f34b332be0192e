"""Works out from the ranks' records how long each waited for the others.

A rank waits from its arrival until the last of the others arrives. The rest of its time is its own
work, so one that is late only because it waited elsewhere does no more than the others.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from itertools import pairwise
from math import frexp, inf, isnan, nan
from operator import sub
from statistics import median, median_low

from hangscope.plugins.pace.step_waits import StepWaits
from hangscope.plugins.pace.tracks import TRANSFERS, Series, Track, transfers

_MOST_STEPS = 96
_SHORTEST_STEP = 0.04  # shorter ones are taken together, since a scheduler's slice would show
_FEWEST_STEPS = 3

Span = tuple[float, float]


class Waits:
    def __init__(
        self, tracks: Sequence[Track], meetings: Sequence[Series], offsets: dict[Hashable, float]
    ) -> None:
        self._tracks, self._offsets = tracks, offsets
        # For each operation: when its last member came, and how long it then took at most.
        self._met = {track: [nan] * len(track.kinds) for track in tracks}
        self._rest = {track: [0.0] * len(track.kinds) for track in tracks}
        self._timed: dict[Track, list[Span]] = defaultdict(list)
        self._unsure = self._total = 0.0
        self._all = [*meetings, *transfers(tracks, offsets)]
        for series in self._all:
            self._meet(series)

    def _shifted(self, series: Series, name: str) -> list[Sequence[float]]:
        shifts = (self._offsets.get(track.clock, 0.0) for track in series.tracks)
        pairs = zip(series.columns(name), shifts, strict=True)
        return [[at - shift for at in column] if shift else column for column, shift in pairs]

    def _meet(self, series: Series) -> None:
        issued = self._shifted(series, "issued")
        met = list(map(max, *issued))
        first = series.tracks[0]
        is_queued = first.is_queued[first.kinds[series.indices[0][0]]]
        rests = [0.0] * len(met)
        if is_queued:
            ended = list(map(min, *self._shifted(series, "completed")))
            durations = series.columns("durations")
            if not isnan(sum(column[len(column) // 2] for column in durations)):
                return self._time(series, met, ended, durations)
            kinds = [first.kinds[index] for index in series.indices[0]]
            head_starts = list(map(sub, met, map(min, *issued)))
            rests = _rests(kinds, head_starts, list(map(sub, ended, met)))
        for track, indices in zip(series.tracks, series.indices, strict=True):
            own, rest = self._met[track], self._rest[track]
            for index, at, after in zip(indices, met, rests, strict=True):
                own[index], rest[index] = at, after
        return None

    def _time(
        self, series: Series, met: list[float], ended: list[float], durations: list[Sequence[float]]
    ) -> None:
        """Note each rank's waits in a series from the durations of its kernels.

        A kernel runs from its rank's arrival on, so the shortest is that of the last to arrive.
        """
        shortest = list(map(min, *durations))
        met = [
            at if isnan(end) else max(at, end - s)
            for at, end, s in zip(met, ended, shortest, strict=True)
        ]
        for track, indices, column in zip(series.tracks, series.indices, durations, strict=True):
            rows = zip(met, column, shortest, strict=True)
            self._timed[track] += [(at - own + least, at) for at, own, least in rows if own > least]
            own_met = self._met[track]
            for index, at in zip(indices, met, strict=True):
                own_met[index] = at

    def _spans(self, track: Track) -> Iterator[Span]:
        """Yield the spans of time in which a rank waited, judging by the times of issue."""
        shift, met, rest = self._offsets.get(track.clock, 0.0), self._met[track], self._rest[track]
        kinds, openers = track.history.kinds, _openers(track)
        is_transfer = [kind.name in TRANSFERS for kind in kinds]
        runs_on = [
            (kind.is_bucket or is_queued) and kind.name not in TRANSFERS
            for kind, is_queued in zip(kinds, track.is_queued, strict=True)
        ]
        pending: list[float] = []  # when the transfers that it has left behind are met
        awaited, counted = -1e18, 0.0
        times = pairwise([*track.issued, 1e18])
        for kind, (now, then), at, after in zip(track.kinds, times, met, rest, strict=True):
            now, then = now - shift, then - shift
            if kind in openers:
                counted = 0.0
            if is_transfer[kind]:
                pending.append(at)
            elif at > awaited:
                awaited = at
            if awaited > then:  # it went on without the others, so it did not wait here
                continue
            until = awaited
            if pending:
                until = max([until, *(at for at in pending if at <= then)])
                pending = [at for at in pending if at > then]
            if runs_on[kind]:  # a lead that it keeps through a step is lost only once
                now, counted = now + counted, max(counted, until - now)
            if until > now:
                self._total += until - now
                self._unsure += 0 if after <= 0 else min(until - now, after)
                yield now, until

    def _cuts(self) -> tuple[list[float], int]:
        """Return the ends of the steps that all records cover, and how many are merged in one."""
        since = max(t.issued[0] - self._offsets.get(t.clock, 0.0) for t in self._tracks)
        track = self._tracks[0]
        kinds, met = track.history.kinds, self._met[track]
        openers = _openers(track, collectives_only=True) or _openers(track)
        anchor = next(iter(openers), None)
        cuts = sorted(
            at for kind, at in zip(track.kinds, met, strict=True) if kind == anchor and at >= since
        )
        if anchor is None or len(cuts) <= _FEWEST_STEPS:
            return [], 1
        typical = median(b - a for a, b in pairwise(cuts))
        stride = max(len(cuts) // _MOST_STEPS, int(_SHORTEST_STEP / max(typical, 1e-4)), 1)
        if kinds[anchor].name in TRANSFERS:  # stages work by turns, so only many show who does more
            stride = max(stride, len(cuts) // 12)
        return cuts[::-stride][::-1], stride

    def sheet(self) -> StepWaits | None:
        """Return each rank's waits by step, or None if too few steps are on record."""
        cuts, stride = self._cuts()
        if len(cuts) <= _FEWEST_STEPS or cuts[-1] <= cuts[0]:
            return None
        waits = {
            track.rank: _by_step(
                self._timed.get(track, ()) if self._timed else [*self._spans(track)], cuts
            )
            for track in self._tracks
        }
        is_queued = not self._timed and any(self._tracks[0].is_queued)
        return StepWaits(
            [b - a for a, b in pairwise(cuts)],
            waits,
            "issues" if is_queued else "arrivals",
            sure_share=1 - self._unsure / self._total if is_queued and self._total else 1.0,
            has_transfers=any(series.is_transfer for series in self._all),
            merged=stride,
        )


def _rests(kinds: list[int], head_starts: list[float], noticed: list[float]) -> list[float]:
    """Estimate how long each operation took once all ranks had issued it.

    Ends are noticed late, so take one of the soonest among the operations of the same kind whose
    first rank was about as far ahead.
    """
    likes = [
        (kind, frexp(max(ahead, 1e-3))[1]) for kind, ahead in zip(kinds, head_starts, strict=True)
    ]
    alike = defaultdict(list)
    for like, after in zip(likes, noticed, strict=True):
        alike[like].append(inf if isnan(after) else after)
    soonest = {like: sorted(own)[len(own) // 20] for like, own in alike.items()}
    return [soonest[like] for like in likes]


def _openers(track: Track, *, collectives_only: bool = False) -> dict[int, float]:
    """Return the kinds of operation that begin a step, each with the usual gap before it.

    Those are frequent and follow a long gap. The one with the longest gap comes first.
    """
    gaps: dict[int, list[float]] = defaultdict(list)
    for kind, (before, now) in zip(track.kinds[1:], pairwise(track.issued), strict=True):
        gaps[kind].append(now - before)
    kinds = track.history.kinds
    counts = Counter(
        {
            k: len(own)
            for k, own in gaps.items()
            if len(own) > _FEWEST_STEPS
            if not (collectives_only and kinds[k].name in TRANSFERS)
        }
    )
    usual = median_low(counts.values()) if len(counts) > 2 else max(counts.values(), default=0)
    typical = {kind: median(gaps[kind]) for kind, count in counts.items() if 2 * count >= usual}
    longest = max(typical.values(), default=0.0)
    ordered = sorted(typical.items(), key=lambda pair: -pair[1])
    return {kind: gap for kind, gap in ordered if gap >= 0.6 * longest}


def _by_step(spans: Sequence[Span], cuts: list[float]) -> list[float]:
    """Sum the spans within each step between `cuts`. Where spans overlap, the time counts once."""
    waits, reached, step = [0.0] * (len(cuts) - 1), cuts[0], 0
    for start, end in sorted(spans):
        reached = start if start > reached else reached
        while reached < end and reached < cuts[-1]:
            while (cut := cuts[step + 1]) <= reached:
                step += 1
            until = end if end < cut else cut
            waits[step] += until - reached
            reached = until
    return waits
