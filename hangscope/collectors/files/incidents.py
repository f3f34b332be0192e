"""Choosing, among bundles, those that make up one incident of one job."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from hangscope.collectors.files.bundles import Found, split_off
from hangscope.collectors.files.saved_jobs import slurm_names
from hangscope.collectors.files.source import Source
from hangscope.collectors.hosts import parts
from hangscope.model import bundle
from hangscope.model.capture import Capture, Gap

Incident = list[Found]  # its latest part first

_SAME_INCIDENT = 600.0  # seconds between two hosts' parts; their clocks may differ too
_SLURM_LOG = re.compile(r"(?:^|/)slurm-(\d+(?:_\d+)?)(?:\.\w+)*$")
_MOST_LISTED = 8
_WRONG = ("hang", "failed")


def load_chosen(found: Sequence[Found], logs: Capture, log_names: Sequence[str]) -> Capture:
    """Load the incident of the job that wrote the logs, or else the latest. Gaps name the rest."""
    if not found:
        return Capture()
    incidents = list(_latest_first(found))
    if (chosen := _of_logs(incidents, logs, log_names)) is None:
        problem = f"no bundle here is of the log's job; left out: {_listing(incidents)}"
        return Capture(gaps=[Gap(problem, "pass one alone")])
    captures = [part.load() for part in chosen]
    whole = captures[0] if len(captures) == 1 else parts.merge(reversed(captures))
    whole.gaps += _left_out(chosen, [other for other in incidents if other is not chosen])
    return whole


def series(folders: Iterable[Path]) -> list[list[Path]]:
    """Group the bundles among `folders` by incident, oldest first. Each host may save its own."""
    sources = []
    for folder in folders:
        with contextlib.suppress(OSError):
            for path in (folder / name for name in bundle.names_in(folder)):
                status = path.stat()
                sources.append(
                    Source(path.as_posix(), str(path), status.st_size, 0, status.st_mtime)
                )
    incidents = _latest_first(split_off(sources)[0])
    return [sorted(Path(part.name) for part in incident) for incident in incidents][::-1]


def _latest_first(found: Sequence[Found]) -> Iterator[Incident]:
    left = sorted(found, key=lambda part: -part.created)
    while left:
        incident = [left.pop(0)]
        ranks = None
        for part in left:
            if _is_part(part, incident[0]):
                ranks = incident[0].share.ranks if ranks is None else ranks
                is_repeat = not part.share.ranks and any(
                    _is_same_job([part], [p]) for p in incident
                )
                if not (is_repeat or ranks & part.share.ranks):
                    incident.append(part)
                    ranks |= part.share.ranks
        left = [part for part in left if part not in incident] if len(incident) > 1 else left
        yield incident


def _is_part(part: Found, latest: Found) -> bool:
    """Return whether `part` belongs to the same incident as `latest`, checking cheap things first.

    Bundles that the user passed as separate paths may be far apart in time.
    """
    if part.argument == latest.argument and latest.created - part.created > _SAME_INCIDENT:
        return False
    if part.allocation != latest.allocation or _is_same_job([part], [latest]):
        return False
    return latest.share.fits(part.share)


def _is_same_job(first: Incident, second: Incident) -> bool:
    """Return whether the two incidents are captures of the same processes."""
    return any(
        a.first_host.name == b.first_host.name
        and not set(a.first_host.pids).isdisjoint(b.first_host.pids)
        and a.allocation == b.allocation
        for a in first
        for b in second
    )


def _of_logs(incidents: list[Incident], logs: Capture, names: Sequence[str]) -> Incident | None:
    """Return the incident that best fits the logs, or None if they are clearly another job's."""
    events = sorted((e for e in logs.log if e.kind == "incident"), key=lambda e: e.line)
    files = [event.file for event in events] or names
    ids = {found[1] for file in files if (found := _SLURM_LOG.search(file))}
    own = [i for i in incidents if not ids.isdisjoint(slurm_names(i[0].environment))]
    cited = [os.path.basename(event.fields["path"]) for event in reversed(events)]
    for name in cited:
        for incident in own or incidents:
            if any(os.path.basename(part.name) == name for part in incident):
                return incident
    if own:
        return own[0]
    for incident in incidents:
        is_other = incident[0].allocation and any(number.isdecimal() for number in ids)
        is_uncited = cited and not incident[0].is_named and incident[0].first_host.incident
        if not (is_other or is_uncited):
            return incident
    return None


def _left_out(chosen: Incident, others: list[Incident]) -> Iterator[Gap]:
    own = [other for other in others if _is_same_job(other, chosen)]
    if strangers := [other for other in others if other not in own]:
        problem = f"these bundles are of several jobs, and this is {_describe(chosen)}"
        yield Gap(f"{problem}; left out: {_listing(strangers)}", "pass one by its name")
    for other in own:
        is_worse = _status(other) in _WRONG and _status(chosen) not in _WRONG
        if is_worse or other[0].argument != chosen[0].argument:
            shows = f", which shows `{_status(other)}`" if is_worse else ""
            problem = f"{other[0].name} is another capture of this job{shows}, left out"
            yield Gap(problem, "pass it alone")
            return


def _listing(incidents: list[Incident]) -> str:
    """Describe one incident of each job, those that went wrong first."""
    jobs: list[Incident] = []
    for incident in sorted(incidents, key=lambda incident: _status(incident) not in _WRONG):
        if not any(_is_same_job(incident, job) for job in jobs[:_MOST_LISTED]):
            jobs.append(incident)
    rest = [f"{len(jobs) - _MOST_LISTED} more"] * (len(jobs) > _MOST_LISTED)
    return ", ".join([*map(_describe, jobs[:_MOST_LISTED]), *rest])


def _describe(incident: Incident) -> str:
    part = incident[0]
    job = f"job {part.allocation} " if part.allocation else ""
    details = filter(None, [f"{job}on {part.first_host.name}", _status(incident)])
    return f"{part.name} ({', '.join(details)})"


def _status(incident: Incident) -> str:
    statuses = [part.manifest.status for part in incident if part.manifest]
    return next((s for s in statuses if s in _WRONG), next(iter(statuses), ""))
