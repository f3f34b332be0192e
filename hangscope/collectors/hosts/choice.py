"""Deciding which of the programs that the hosts offer make up the job."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from hangscope import hostnames
from hangscope.collectors.hosts.messages import Found, Likeness, Offer, Scope, Watch
from hangscope.errors import HangscopeError
from hangscope.model.ranks import RankSet
from hangscope.shell import advised

_MOST_LISTED = 6


@dataclass
class _Job:
    first: Offer
    offers: dict[str, Offer] = field(default_factory=dict)  # by host
    ranks: RankSet = field(default_factory=RankSet)

    def add(self, offers: Mapping[str, Offer]) -> None:
        self.offers.update(offers)
        for offer in offers.values():
            self.ranks |= offer.ranks

    def describe(self) -> str:
        details = [self.ranks.phrase()] if self.ranks else []
        details += [f"meeting at {point}"] if (point := self.first.meeting_point) else []
        details += [self.first.step] if self.first.step else []
        place = f"`{self.first.command}` on {hostnames.fold(self.offers)}"
        return f"{place} ({', '.join(details)})" if details else place


def check_pattern(match: str | None) -> None:
    try:
        re.compile(match or "")
    except (re.error, OverflowError, RecursionError) as error:
        raise HangscopeError(
            f"--match {match!r} is no regular expression: {error}",
            "put a backslash before each of ( [ * + ? that stands for itself",
        ) from None


def choose(found: Mapping[str, Found], scope: Scope) -> dict[str, Offer]:
    """Return the job's offer by host. Raise HangscopeError unless exactly one job fits."""
    offers = _without_starters(_without_repeats(found))
    best = max((offer.likeness for _, offer in offers), default=None)
    is_named = scope.match is not None or scope.is_exclusive
    if best is None or (best == Likeness.PYTHON and not is_named):
        raise _no_job(found, offers, scope)
    jobs = _jobs([(host, offer) for host, offer in offers if offer.likeness == best])
    if len(jobs) > 1:
        raise HangscopeError(
            f"{len(jobs)} jobs fit: {_listing(jobs)}",
            f"choose one with --match, as in {advised('--match', _telling_pattern(jobs))}",
        )
    # The same program may not have got as far on some hosts, and those may be the culprits.
    chosen, programs = jobs[0].offers, {offer.program for offer in jobs[0].offers.values()}
    behind = [(h, o) for h, o in offers if h not in chosen and o.program in programs]
    counts = Counter(host for host, _ in behind)
    return chosen | {host: offer for host, offer in behind if counts[host] == 1}


def order_for(chosen: Mapping[str, Offer], found: Mapping[str, Found]) -> Watch:
    """Return the order to sample the chosen job, excusing hosts whose like offer was not chosen."""
    jobs = {(offer.key, offer.likeness) for offer in chosen.values()}
    excused = [
        answer.collector
        for host, answer in found.items()
        if host not in chosen and any((o.key, o.likeness) in jobs for o in answer.offers)
    ]
    return Watch(sorted(jobs), excused)


def _without_repeats(found: Mapping[str, Found]) -> list[tuple[str, Offer]]:
    """List the offers by host, each process only once: two host names may lead to one machine."""
    offers = [(host, offer) for host, answer in found.items() for offer in answer.offers]
    taken: set[tuple[str, int]] = set()
    kept = []
    for host, offer in sorted(offers, key=lambda o: (not o[1].is_near, hostnames.order(o[0]))):
        processes = {(found[host].process_table, pid) for pid in offer.pids}
        if taken.isdisjoint(processes):
            taken |= processes
            kept.append((host, offer))
    return kept


def _without_starters(offers: list[tuple[str, Offer]]) -> list[tuple[str, Offer]]:
    """Drop an offer without ranks if its host has another of the same program with ranks.

    A launcher that starts its own host's ranks over ssh, as DeepSpeed does, is not a second job.
    """
    running = {(host, offer.program) for host, offer in offers if offer.ranks}
    return [(host, o) for host, o in offers if o.ranks or (host, o.program) not in running]


def _jobs(offers: list[tuple[str, Offer]]) -> list[_Job]:
    by_key: dict[tuple[str, str], list[_Job]] = defaultdict(list)
    for host, offer in offers:
        alike = by_key[offer.key, host if offer.key.startswith("localhost:") else ""]
        if (job := next((job for job in alike if host not in job.offers), None)) is None:
            alike.append(job := _Job(offer))
        job.add({host: offer})
    jobs: list[_Job] = []
    for job in (job for alike in by_key.values() for job in alike):
        if whole := next((other for other in jobs if _are_one(other, job)), None):
            whole.add(job.offers)
        else:
            jobs.append(job)
    return jobs


def _are_one(first: _Job, second: _Job) -> bool:
    """Return whether two sets of offers are one job, even though their keys may differ.

    Hosts may know their meeting point by different names, or be wrong about it.
    """
    if first.ranks & second.ranks or any(host in first.offers for host in second.offers):
        return False
    ours, theirs = first.first, second.first
    if ours.is_ray or theirs.is_ray:
        return False
    if ours.is_formed and theirs.is_formed:
        ports = {(offer.meeting_point or "").rpartition(":")[2] for offer in (ours, theirs)}
        return len(ports - {""}) <= 1 and ours.world_size == theirs.world_size
    return ours.program == theirs.program or (ours.step is not None and ours.step == theirs.step)


def _listing(jobs: list[_Job]) -> str:
    rest = [f"{len(jobs) - _MOST_LISTED} more"] if len(jobs) > _MOST_LISTED else []
    return "; ".join([*(job.describe() for job in jobs[:_MOST_LISTED]), *rest])


def _telling_pattern(jobs: list[_Job]) -> str:
    """Return a `--match` pattern that fits the first job and no other, or else a placeholder."""
    names = [(job.first.program, job.first.meeting_point, job.first.step) for job in jobs]
    others = " ".join(name for own in names[1:] for name in own if name)
    return next((name for name in names[0] if name and name not in others), "PATTERN")


def _no_job(
    found: Mapping[str, Found], offers: list[tuple[str, Offer]], scope: Scope
) -> HangscopeError:
    hosts = hostnames.fold(found)
    if scope.match is not None:
        return HangscopeError(
            f"no Python program on {hosts} matches {scope.match!r}",
            "--match takes a regular expression for part of its command line, as `pgrep -f` does",
        )
    if not offers:
        return HangscopeError(f"no Python program runs on {hosts}", "check that the job still runs")
    return HangscopeError(
        f"no torch or JAX job of yours runs on {hosts}, only {_listing(_jobs(offers))}",
        "name the program with --match; if it is another user's, add "
        "--remote-command 'sudo hangscope'",
    )
