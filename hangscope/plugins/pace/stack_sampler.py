"""What the ranks' profiles show: who waits, and where a late rank spends the time."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from itertools import groupby
from statistics import median_high
from typing import NamedTuple

from hangscope.analyzers.job import Job
from hangscope.model.capture import Frame, Process
from hangscope.model.timing import Line, Occupation, Spot
from hangscope.plugins.pace.step_waits import StepWaits

ENOUGH_SECONDS = 4.0
_PARTS = 6
_FEWEST_TICKS = 3
_MOST_COMPARED = 64
_LONGEST_WAIT = 0.6  # of the watch; beyond it, one long step would pass for the pace of all
_WAITS: tuple[Occupation, ...] = ("collective", "transfer")


class Place(NamedTuple):
    """A line at which one rank spends more of its time than the others do."""

    line: Line
    occupation: Occupation
    own: float  # shares of the time
    others: float


def _spots(job: Job, process: Process) -> list[Spot]:
    """Return the spots of a rank's profile, corrected for asynchronous operations.

    A wait on a handle leaves no frame, so it is told by its source line. Until then, the rank works
    on while its collective is pending.
    """
    kinds = process.history.kinds if process.history else []
    issuing = {kind.line for kind in kinds}
    is_blocking = bool(kinds) and None not in issuing and blocks(process)

    def corrected(spot: Spot) -> Spot:
        line, is_pending = spot.line, spot.occupation == "collective"
        site = job.site(process, Frame(line.file, line.line, line.function))
        has_left = is_pending and is_blocking and line not in issuing
        if (has_left or spot.occupation == "work") and site and ".wait()" in site.text:
            return Spot(line, "transfer")
        return Spot(line, "overlap") if has_left else spot

    return list(map(corrected, process.profile.spots if process.profile else []))


def blocks(process: Process) -> bool:
    """Return whether the rank's collectives block their caller, and are not queued on a GPU."""
    return not any(group.is_queued for group in process.groups)


def _shares(job: Job, process: Process) -> dict[Spot, float]:
    spots, shares = _spots(job, process), defaultdict[Spot, float](float)
    counts = (
        Counter(t for t in process.profile.ticks if t < len(spots))
        if process.profile
        else Counter()
    )
    total = counts.total()
    for tick, count in counts.items():
        shares[spots[tick]] += count / total
    return shares


def _share(job: Job, process: Process, occupations: Collection[Occupation]) -> float:
    return sum(share for s, share in _shares(job, process).items() if s.occupation in occupations)


def escapes_records(job: Job, ranks: Sequence[Process], *, has_transfers: bool) -> bool:
    """Whether ranks wait where the records do not say, or work where these say that they wait."""
    unseen: list[Occupation] = ["overlap"] if has_transfers else ["overlap", "transfer"]
    some = ranks[:: len(ranks) // _MOST_COMPARED + 1]
    return any(_share(job, p, unseen if p.history else _WAITS) > 0.05 for p in some)


def least_waiting(job: Job, ranks: Sequence[Process]) -> int | None:
    """The rank that waits clearly less than most."""
    shares = {p.rank or 0: _share(job, p, _WAITS) for p in ranks if p.profile}
    least, usual = (
        min(shares, key=shares.__getitem__, default=0),
        median_high(shares.values() or [0]),
    )
    return least if shares and shares[least] + 0.1 < usual else None


def sheet_of(job: Job, ranks: Sequence[Process]) -> StepWaits | None:
    """Estimate each rank's waits from its profile, or return None if the profiles show too little.

    This serves a job that waits where no recorder sees it, as in gloo's transfers.
    """
    profiles = [process.profile for process in ranks if process.profile]
    if len(profiles) < len(ranks) or min(len(profile.ticks) for profile in profiles) < 4 * _PARTS:
        return None
    part, waits = min(profile.seconds for profile in profiles) / _PARTS, {}
    for process, profile in zip(ranks, profiles, strict=True):
        held = [spot.occupation in _WAITS for spot in _spots(job, process)]
        runs = groupby(tick < len(held) and held[tick] for tick in profile.ticks)
        longest = max((len(list(run)) for is_held, run in runs if is_held), default=0)
        if longest > _LONGEST_WAIT * len(profile.ticks):
            return None
        size = len(profile.ticks) / _PARTS
        pieces = (profile.ticks[round(i * size) : round((i + 1) * size)] for i in range(_PARTS))
        seen = ([held[tick] for tick in piece if tick < len(held)] for piece in pieces)
        waits[process.rank or 0] = [part * sum(own) / max(len(own), 1) for own in seen]
    return StepWaits([part] * _PARTS, waits, "glances", has_transfers=True)


def place_of(job: Job, late: Process, others: Collection[Process], excess: float) -> Place | None:
    """Return the line at which `late` works longest beyond what the others do, if one stands out.

    `excess` is the share of its time that is to be explained.
    """
    compared = [process for process in others if process.profile][:_MOST_COMPARED]
    if not (late.profile and compared):
        return None
    usual: dict[object, float] = defaultdict(float)
    for process in compared:
        for spot, share in _shares(job, process).items():
            usual[_likeness(spot)] += share / len(compared)
    own: dict[object, float] = defaultdict(float)
    shares = _shares(job, late)
    shown = {_likeness(spot): spot for spot in sorted(shares, key=shares.__getitem__)}
    for spot, share in shares.items():
        own[_likeness(spot)] += share * (spot.occupation not in _WAITS)
    if (best := max(own, key=lambda key: own[key] - usual[key], default=None)) is None:
        return None
    more = own[best] - usual[best]
    if more < excess / 3 or more * len(late.profile.ticks) < _FEWEST_TICKS:
        return None
    return Place(shown[best].line, shown[best].occupation, own[best], usual[best])


def _likeness(spot: Spot) -> object:
    """Return the key by which spots are compared between ranks.

    A garbage collection can begin at any line, so its line is left out.
    """
    line = spot.line
    where = (line.file.rpartition("/")[2], line.line) if spot.occupation != "garbage" else None
    return where, "work" if spot.occupation == "overlap" else spot.occupation
