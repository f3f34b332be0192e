"""How the hosts of a job differ in their versions and settings."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from hangscope import hostnames
from hangscope.analyzers.job import Job
from hangscope.model.capture import Process
from hangscope.model.diagnosis import Finding

# Settings that all ranks must share. Those that name a device or an interface may rightly differ,
# and are mentioned only where the hosts cannot talk to each other.
_SHARED = re.compile(
    r"NCCL_(?!DEBUG|BLOCKING|ASYNC).*|FI_PROVIDER|TORCH_DISTRIBUTED_DEBUG"
    r"|XLA_FLAGS|LIBTPU_INIT_ARGS|JAX_(ENABLE_X64|CPU_COLLECTIVES_IMPLEMENTATION)"
)
_LOCAL = re.compile(r"(NCCL|GLOO)_SOCKET_IFNAME|NCCL_IB_(HCA|GID_INDEX)")


_BETWEEN_HOSTS = ("collective-stalled", "rendezvous-incomplete", "device-stalled")
_MOST_DIFFERENCES = 3
_LONGEST_VALUE = 30


@dataclass(frozen=True)
class _Difference:
    name: str
    text: str


def mention(finding: Finding, job: Job) -> None:
    """Add to a finding the versions and settings in which the job's hosts differ."""
    is_between = finding.code in _BETWEEN_HOSTS
    found = [d for d in _differences(job) if is_between or not _LOCAL.fullmatch(d.name)]
    shown = found[:_MOST_DIFFERENCES]
    finding.evidence += [difference.text for difference in shown]
    if rest := found[_MOST_DIFFERENCES:]:
        finding.evidence.append(f"these differ too: {', '.join(d.name for d in rest)}")
    if is_between and (names := [d.name for d in shown if not _LOCAL.fullmatch(d.name)]):
        finding.help = [*finding.help, f"use the same {' and '.join(names)} on every host"]


def _differences(job: Job) -> Iterator[_Difference]:
    # A process that could not be read has no settings, which is not to have them unset.
    ranks = [
        main.process for main in job.main_threads if main.process.host and not main.process.origins
    ]
    for package in sorted({name for process in ranks for name in process.versions}):
        values = [(p, p.versions[package]) for p in ranks if package in p.versions]
        yield from _compare(package, values)
    readable = [process for process in ranks if process.environment]
    for name in sorted(set().union(*(process.environment for process in readable))):
        if _SHARED.fullmatch(name) or _LOCAL.fullmatch(name):
            yield from _compare(name, [(p, p.environment.get(name, "unset")) for p in readable])


def _compare(name: str, values: Sequence[tuple[Process, str]]) -> Iterator[_Difference]:
    sides: dict[str, set[str]] = defaultdict(set)
    for process, value in values:
        sides[value].add(process.host)
    if len({frozenset(hosts) for hosts in sides.values()}) < 2:
        return
    ordered = sorted(sides.items(), key=lambda side: (len(side[1]), side[0] == "unset", side[0]))
    (odd, few), (usual, many) = ordered[0], ordered[-1]
    text = f"{name} is {_short(odd)} on {hostnames.fold(few, 24)}, "
    text += f"but {_short(usual)} on {hostnames.fold(many, 24)}"
    yield _Difference(name, text + ", and otherwise on others" * (len(sides) > 2))


def _short(value: str) -> str:
    return value if len(value) <= _LONGEST_VALUE else f"…{value[1 - _LONGEST_VALUE :]}"
