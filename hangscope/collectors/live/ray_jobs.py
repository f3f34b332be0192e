"""A Ray job's processes on this host: its driver and workers, without Ray's own."""

from __future__ import annotations

import re
from collections.abc import Sequence

from hangscope.collectors.live.member import Member
from hangscope.collectors.live.table import Table
from hangscope.plugins.ray.read import core_log

_DAEMON = re.compile(
    r"/ray/(core/src|dashboard|autoscaler|_private/(log_monitor|runtime_env|ray_process_reaper))"
    r"|^ray::(DashboardAgent|RuntimeEnvAgent)|^ray-dashboard"
)


def is_ray_daemon(member: Member) -> bool:
    """Whether this is one of Ray's own processes, which never rest and say nothing of a job."""
    return any(map(_DAEMON.search, member.command[:3]))


def ray_job(found: set[int], given: Sequence[int], table: Table) -> set[int] | None:
    """Return the pids of the whole Ray job that `found` is part of, or None if there is none.

    A search is needed because a job's workers are not children of its driver.
    """
    members = table.members(found)
    named = sorted(
        (m for m in members if m.ray and m.ray.job),
        key=lambda m: (m.pid not in given, not (m.ray and m.ray.is_driver), m.stat.start_ticks),
    )
    if not named or (own := named[0].ray) is None:
        return None
    candidates = (pid for pid in table.others(found) if core_log(pid) is not None)
    everyone = [*members, *table.members(candidates)]
    in_session = [m for m in everyone if m.ray and m.ray.session == own.session]
    foreign = [m.pid for m in in_session if m.ray and m.ray.job not in (own.job, "")]
    spare = {
        m.pid for m in in_session if m.ray and not m.ray.job and m.command[:1] == ["ray::IDLE"]
    }
    joined = [m.pid for m in in_session if m.pid not in foreign]
    whole = found.union(*map(table.tree, joined)) - set(foreign) - spare
    return {member.pid for member in table.members(whole) if not is_ray_daemon(member)}
