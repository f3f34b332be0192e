"""Joining the hosts' parts into one capture."""

from __future__ import annotations

from collections.abc import Iterable

from msgspec.structs import replace

from hangscope import hostnames
from hangscope.model.capture import Capture, Host, Process


def named(part: Capture, name: str) -> Capture:
    """Rename the part's host to `name`, as the user knows it. Its own name may not be unique."""
    for host in part.hosts:
        host.name = name
    for process in part.processes:
        process.host = name
    return part


def merge(parts: Iterable[Capture]) -> Capture:
    """Merge parts into one capture. A host may have several, as when each task has a watchdog."""
    hosts: dict[str, Host] = {}
    processes: dict[tuple[str, int], Process] = {}
    whole = Capture()
    for part in parts:
        for host in part.hosts:
            hosts[host.name] = _joined(hosts.get(host.name), host)
        processes.update(((process.host, process.pid), process) for process in part.processes)
        whole.log += part.log
        whole.gaps += part.gaps
    whole.hosts = [hosts[name] for name in sorted(hosts, key=hostnames.order)]
    whole.processes = list(processes.values())
    return whole


def _joined(known: Host | None, host: Host) -> Host:
    if known is None:
        return host
    files = known.sites.keys() | host.sites.keys()
    return replace(
        known,
        pids=list(dict.fromkeys([*known.pids, *host.pids])),
        exited_ranks=known.exited_ranks | host.exited_ranks,
        sites={file: known.sites.get(file, {}) | host.sites.get(file, {}) for file in files},
        gaps=[*known.gaps, *host.gaps],
    )
