"""Telling ranks that slow a job from those that are late by turns, or by chance."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from math import comb
from statistics import fmean, median

from hangscope.model.ranks import RankSet
from hangscope.plugins.pace.step_waits import StepWaits

LEAST_SLOWDOWN = 1.1
LEAST_SHARE = 1 - 1 / LEAST_SLOWDOWN
FEWEST_STEPS, _FEWEST_DELAYS = 6, 3
_CHANCE = 0.002
_NEARBY_STEPS = 20


@dataclass
class Lateness:
    ranks: RankSet
    worst: int
    # Those that are about as late as it. The rest may be waiting for them where nothing records it.
    latest: RankSet
    steps: range  # the steps that show the lateness
    delays: int  # how many of them it was late in
    seconds: float  # what the lateness cost in all
    share: float  # of the time
    by_turns: float  # the share that is lost besides, to their being unequally late
    lengthens_steps: bool  # the steps in which it is on time are shorter

    @property
    def slowdown(self) -> float:
        return 1 / (1 - min(self.share, 0.999))


def find_lateness(sheet: StepWaits, starved: Mapping[int, float]) -> Lateness | None:
    """Return the ranks that are late in step after step, and what that costs, or None.

    `starved` is the share of its time for which each rank lacked a core.
    """
    if len(sheet.steps) < FEWEST_STEPS:
        return None
    extra = {
        rank: [usual - wait for usual, wait in zip(sheet.usual, waits, strict=True)]
        for rank, waits in sheet.waits.items()
    }
    onsets = {rank: _onset(own, sheet.steps) for rank, own in extra.items() if max(own) > 0}
    for worst in sorted(onsets, key=lambda rank: -onsets[rank][0])[:3]:
        if found := _lateness(worst, onsets[worst][1], extra, sheet, starved):
            return found
    return None


def imbalance(sheet: StepWaits, steps: range) -> float:
    """Return the factor by which late ranks slow `steps`, whichever rank is late in each."""
    least = list(map(min, *sheet.waits.values()))
    lost = sum(sheet.usual[step] - least[step] for step in steps)
    return 1 / (1 - min(lost / sum(sheet.steps[steps.start : steps.stop]), 0.999))


def _onset(extra: Sequence[float], steps: Sequence[float]) -> tuple[float, int]:
    """Return a score for how late a rank is in the latest steps, and the step at which that began.

    Delays are capped at the third longest, so that a single one does not stand out.
    """
    most = sorted(extra)[-_FEWEST_DELAYS]
    gains = [
        min(e, most) - min(step, most / LEAST_SHARE) * LEAST_SHARE / 2
        for e, step in zip(extra, steps, strict=True)
    ]
    gain, count = max(zip(accumulate(reversed(gains)), range(1, len(gains) + 1), strict=True))
    return gain, len(gains) - count


def _lateness(
    worst: int,
    onset: int,
    extra: Mapping[int, list[float]],
    sheet: StepWaits,
    starved: Mapping[int, float],
) -> Lateness | None:
    own, count = extra[worst], len(sheet.steps)
    if count - onset < _FEWEST_DELAYS or (size := _size_of_delays(own[onset:])) <= 0:
        return None
    delays = [step for step in range(onset, count) if own[step] >= size / 2]
    if len(delays) < _FEWEST_DELAYS:
        return None
    is_sparse = len(delays) < 0.7 * (count - onset)
    spacing = (delays[-1] - delays[0]) / (len(delays) - 1)
    if count - delays[-1] > 2 * spacing + 2:  # it is over
        return None
    # From one delay to the last, so as to hold whole periods.
    steps = range(delays[0] + 1, delays[-1] + 1) if is_sparse else range(onset, count)
    most = 3 * sorted(own[onset:])[-_FEWEST_DELAYS]
    usual_steps = [step for step in steps if own[step] <= most]
    seconds = sum(sheet.steps[step] for step in usual_steps)
    totals = {rank: sum(map(e.__getitem__, usual_steps)) for rank, e in extra.items()}
    late = {r for r, total in totals.items() if total >= 0.6 * totals[worst] and total > 0}
    if worst not in late or len(late) == len(extra):
        return None
    others = [rank for rank in extra if rank not in late]
    cost = totals[worst] - max(0.0, *(totals[rank] for rank in others))
    if cost - _by_crowding(worst, others, starved) * seconds < LEAST_SHARE * seconds:
        return None
    latest = [max(extra[rank][step] for rank in others) for step in range(count)]
    rivals = [
        step for step in range(count) if latest[step] >= size / 2 and latest[step] > own[step]
    ]
    if not _is_beyond_chance(len(delays), rivals, onset, len(late) / len(extra)):
        return None
    timely = [s for s in range(max(onset - _NEARBY_STEPS, 0), count) if own[s] < size / 4]
    longer = median(sheet.steps[s] for s in delays) - _typical(sheet.steps, timely)
    has_timely = len(timely) >= _FEWEST_DELAYS and sheet.source != "glances"
    if has_timely and longer < size / 3 and (is_sparse or sheet.source == "issues"):
        return None  # its being late changes nothing
    late = {r for r in late if sum(extra[r][step] >= size / 4 for step in delays) > len(delays) / 2}
    by_turns = sum(
        max(extra[rank][step] for rank in late) - fmean(extra[rank][step] for rank in late)
        for step in usual_steps * bool(late)
    )
    return Lateness(
        RankSet(late | {worst}),
        worst,
        RankSet(rank for rank in late | {worst} if totals[rank] >= 0.92 * totals[worst]),
        steps,
        sum(step in steps for step in delays),
        cost,
        cost / seconds,
        by_turns / seconds,
        has_timely,
    )


def _size_of_delays(extra: Sequence[float]) -> float:
    """Return a typical delay: the median, with each delay weighted by its length.

    The two longest are first cut down to the third.
    """
    ordered = sorted(extra, reverse=True)
    ordered = [
        e for e in (*[ordered[_FEWEST_DELAYS - 1]] * 2, *ordered[_FEWEST_DELAYS - 1 :]) if e > 0
    ]
    half = sum(ordered) / 2
    return next(
        (e for e, total in zip(ordered, accumulate(ordered), strict=True) if total >= half), 0.0
    )


def _typical(steps: Sequence[float], chosen: Sequence[int]) -> float:
    """Return the median length of the last few `chosen` steps. A job's first steps are unusual."""
    return median([steps[step] for step in chosen[-_NEARBY_STEPS:]] or [0.0])


def _by_crowding(worst: int, others: Sequence[int], starved: Mapping[int, float]) -> float:
    """Return the share of time that `worst` lost beyond the others because all ranks lack cores.

    On such a crowded host, which rank gets the least is up to the scheduler.
    """
    usual = median([starved[rank] for rank in others if rank in starved] or [0.0])
    return max(starved.get(worst, 0.0) - usual, 0.0) if usual > LEAST_SHARE else 0.0


def _is_beyond_chance(delays: int, rivals: Sequence[int], onset: int, chance: float) -> bool:
    """Return whether a rank was late too often for that to be chance.

    `rivals` are the steps in which another rank was as late.
    """
    since = sum(step >= onset for step in rivals)
    if len(rivals) <= 1 and delays >= _FEWEST_DELAYS + 2 * len(rivals):
        return True
    turns = delays + since
    as_many = sum(
        comb(turns, k) * chance**k * (1 - chance) ** (turns - k) for k in range(delays, turns + 1)
    )
    # The onset was picked to fit this rank, so allow for each earlier one that could have been.
    return as_many / chance * (1 + len(rivals) - since) < _CHANCE and delays > 2 * since
