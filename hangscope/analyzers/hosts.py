"""What only several hosts together show: where the unseen ranks are."""

from __future__ import annotations

from collections import Counter

from hangscope.analyzers.job import Job
from hangscope.model.capture import Host


def missing_hosts(job: Job) -> list[Host]:
    """The hosts on which the unseen ranks must be, or should be; none where that is in doubt."""
    loads = Counter(process.host for process in job.ranks.values())
    if not job.unseen or not loads:
        return []
    most = max(loads.values())
    failed = [host for host in job.capture.hosts if host.failure]
    # A cluster also lists those that ended long ago, so these too have to tally.
    if most * (sum(host.failure == "ended" for host in failed) - 1) >= len(job.unseen):
        failed = [host for host in failed if host.failure != "ended"]
    if job.incident and len(loads) > 1:  # no watchdog speaks for a host that has died
        failed = [Host(address, failure="unreachable") for address in silent_strangers(job)]
    if failed:
        return failed if len(job.unseen) <= most * len(failed) else []
    # An idle host may simply be none of the job's, so the numbers have to tally.
    idle = [host for host in job.capture.hosts if not host.pids]
    return idle if len(job.unseen) == most * len(idle) else []


def silent_strangers(job: Job) -> list[str]:
    """Return the addresses that do not answer the ranks, and belong to no captured host."""
    own = {address for host in job.capture.hosts for address in host.addresses}
    peers = {address_of(peer) for process in job.ranks.values() for peer in process.unanswered}
    return sorted(peers - own - {"127.0.0.1", "::1"})


def address_of(endpoint: str) -> str:
    return endpoint.rpartition(":")[0].strip("[]")


def hosts_by_address(job: Job) -> dict[str, str]:
    """Map addresses to host names, leaving out those that several hosts have, such as docker0's."""
    owners = [(address, host.name) for host in job.capture.hosts for address in host.addresses]
    counts = Counter(address for address, _ in owners)
    return {address: name for address, name in owners if counts[address] == 1}
