"""Finding the job on this host, for an `attach` that is given no PID."""

from __future__ import annotations

import os

from hangscope.collectors.hosts import search
from hangscope.collectors.hosts.choice import check_pattern
from hangscope.collectors.hosts.messages import Likeness, Offer, Scope
from hangscope.collectors.live.member import Member
from hangscope.errors import HangscopeError
from hangscope.system import procfs

_MOST_LISTED = 12
_HOSTS = "for a job on other hosts, see `hangscope attach --help`"


def only_job(match: str | None) -> tuple[int, str]:
    """Return a pid and a description of the only job here that has ranks, or fits `match`.

    Raises HangscopeError, which lists the candidates, unless there is exactly one.
    """
    check_pattern(match)
    scope = Scope(match=match)
    offers = [
        pair for pair in search.offers_of(search.find_programs(scope), scope) if _is_own(pair[0])
    ]
    fitting = [pair for pair in offers if match is not None or pair[0].ranks]
    if match is not None and sum(bool(offer.ranks) for offer, _ in offers) == 1:
        fitting = [pair for pair in offers if pair[0].ranks]
    if len(fitting) == 1:
        return _pid(*fitting[0]), _describe(fitting[0][0])
    if not offers and match is not None:
        raise HangscopeError(
            f"no Python program of yours on this host matches {match!r}",
            "--match takes a regular expression for part of its command line, as `pgrep -f` does",
        )
    if not offers:
        raise HangscopeError(
            "no Python program of yours runs on this host", f"give a PID; {_HOSTS}"
        )
    listed = fitting or offers
    rows = [f"{_pid(offer, job):>9}  {_describe(offer)}" for offer, job in listed[:_MOST_LISTED]]
    rows += [f"{'':9}  and {len(listed) - _MOST_LISTED} more"] * (len(listed) > _MOST_LISTED)
    problem = (
        f"{len(fitting)} jobs fit" if fitting else "none of your Python programs here has ranks"
    )
    raise HangscopeError(
        problem,
        f"name one, as in `hangscope attach {_pid(*listed[0])}`, or with --match",
        tuple(rows),
    )


def _is_own(offer: Offer) -> bool:
    """Whether the job is this user's. For root, every job counts."""
    owner = procfs.fields(f"/proc/{offer.pids[0]}/status").get("Uid", "").split()[:1]
    return os.geteuid() == 0 or owner == [str(os.getuid())]


def _pid(offer: Offer, job: list[Member]) -> int:
    """Return the pid to attach to: the Python launcher of all its ranks, or else its first pid."""
    parents = {member.stat.parent for member in job if member.pid in offer.pids}
    launchers = [m.pid for m in job if {m.pid} == parents and m.role == "launcher" and m.is_python]
    return (launchers or offer.pids)[0]


def _describe(offer: Offer) -> str:
    details = [offer.ranks.phrase()] if offer.ranks else []
    details += ["uses torch or JAX"] * (offer.likeness == Likeness.FRAMEWORK)
    details += [offer.step] if offer.step else []
    return offer.command + f" ({', '.join(details)})" * bool(details)
