"""Whether two supervisors watch parts of one job. Other jobs may share their folder."""

from __future__ import annotations

import os
import socket
from collections.abc import Mapping, Sequence

from msgspec import Struct

from hangscope.collectors.live import identity
from hangscope.collectors.live.host import describe_host
from hangscope.collectors.live.member import Member
from hangscope.collectors.redact import Redactor
from hangscope.model.ranks import RankSet

# Each is the same for all tasks that one command started.
_LAUNCHES = [("SLURM_JOB_ID", "SLURM_STEP_ID"), ("PMIX_NAMESPACE",), ("TPU_WORKER_HOSTNAMES",)]


class Share(Struct, omit_defaults=True):
    """One supervisor's share of a job."""

    allocation: str = ""  # Slurm's
    launch: str = ""
    points: list[str] = []  # its meeting point, under each name that others may have for it
    ranks: RankSet = RankSet()  # none until they are known to be ranks of one job
    world_size: int = 0
    awaits_launchers: bool = False

    @property
    def has_others(self) -> bool:
        return self.awaits_launchers or 0 < len(self.ranks) < self.world_size

    @property
    def job(self) -> str:
        return next(iter(self.points), self.launch)

    def is_kin(self, other: Share) -> bool:
        """Return whether `other` is another share of the same job."""
        if self.allocation != other.allocation or self.ranks & other.ranks:
            return False
        if not set(self.points).isdisjoint(other.points):
            return True
        ports = {share.points[0].rpartition(":")[2] for share in (self, other) if share.points}
        return self.launch == other.launch != "" and len(ports) < 2


def find_share(members: Sequence[Member], departed: RankSet) -> Share:
    ranks = [member for member in members if member.role == "rank"]
    variables = (ranks[0].environment if ranks else None) or os.environ
    share = Share(variables.get("SLURM_JOB_ID", ""), _launch(variables))
    point = next(filter(None, map(identity.meeting_point, ranks)), None)
    # Slurm also numbers tasks that have nothing to do with each other.
    if point or any(member.world or member.jax for member in ranks):
        share.points = _names_of(Redactor().address(point)) if point else []
        share.ranks = RankSet(member.rank or 0 for member in ranks) | departed
        share.world_size = max(member.world_size or 0 for member in ranks)
    elif not (ranks or departed) and variables.get("SLURM_STEP_NUM_TASKS", "1") != "1":
        launchers = (m for m in members if m.is_launcher and m.is_python and not m.is_supervisor)
        share.awaits_launchers = any(launchers)
    return share


def _launch(variables: Mapping[str, str]) -> str:
    names = next((names for names in _LAUNCHES if all(n in variables for n in names)), ())
    return ".".join(variables[name] for name in names)


def _names_of(point: str) -> list[str]:
    """Return the names that other hosts may have for a meeting point, given as `host:port`.

    On its own host, it is often given as localhost.
    """
    host, _, port = point.rpartition(":")
    if host != "localhost":
        return [point]
    own, name = describe_host(), socket.gethostname()
    names = [own.name, name, name.partition(".")[0], *own.addresses]
    return [f"{name}:{port}" for name in dict.fromkeys(names)]
