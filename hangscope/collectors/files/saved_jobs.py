"""Identifying the job in a bundle, to tell whether two bundles are parts of one capture."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from hangscope.model.capture import Host, Process
from hangscope.model.ranks import RankSet


@dataclass(frozen=True)
class Share:
    """The part of a job that one bundle holds, and what identifies that job."""

    ranks: RankSet
    world_size: int
    launch: str  # the watchdog's id for the job
    points: set[str]  # its meeting point, under each name that other hosts may have for it
    program: str
    is_formed: bool

    @classmethod
    def of(cls, hosts: Sequence[Host], processes: Sequence[Process]) -> Share:
        ranks = [process for process in processes if process.role == "rank"]
        point = next((rank.meeting_point for rank in ranks if rank.meeting_point), None)
        scripts = (word for rank in ranks for word in rank.command if word.endswith(".py"))
        return cls(
            ranks=RankSet(rank.rank for rank in ranks if rank.rank is not None),
            world_size=max((rank.world_size or 0 for rank in ranks), default=0),
            launch=next((host.incident.job for host in hosts if host.incident), ""),
            points=_names_of(point, hosts) if point else set(),
            program=next(scripts, "").rpartition("/")[2],
            is_formed=any(rank.groups for rank in ranks),
        )

    def fits(self, other: Share) -> bool:
        """Return whether the two may be parts of one job. The caller compares their Slurm ids."""
        pair = self, other
        if self.ranks & other.ranks or any(0 < s.world_size <= len(s.ranks) for s in pair):
            return False
        is_formed = self.is_formed and other.is_formed
        if is_formed and self.world_size != other.world_size:
            return False
        if self.points & other.points or self.launch == other.launch != "":
            return True
        # Ranks that have yet to meet may be wrong about where.
        meet_apart = is_formed and bool(self.points and other.points)
        return bool(self.ranks and other.ranks) and self.program == other.program and not meet_apart


def _names_of(point: str, hosts: Sequence[Host]) -> set[str]:
    name, _, port = point.rpartition(":")
    names = {name.strip("[]")}
    for host in hosts:
        own = {host.name, host.name.partition(".")[0], *host.addresses}
        if name == "localhost" or {*names, name.partition(".")[0]} & own:
            names |= own
    if not name.replace(".", "").isdecimal() and "/" not in point:
        names.add(name.partition(".")[0])
    return {f"{name}:{port}" for name in names - {"localhost"}}


def slurm_names(environment: Mapping[str, str]) -> set[str]:
    """Return the ids that the job's log may be named by: its own, its array's, or `ARRAY_TASK`."""
    job, array, task = (
        environment.get(f"SLURM_{name}_ID", "") for name in ("JOB", "ARRAY_JOB", "ARRAY_TASK")
    )
    return {job, array, f"{array}_{task}" if task else ""} - {""}
