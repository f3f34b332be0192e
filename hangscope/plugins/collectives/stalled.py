"""An operation that lacks nobody, and still does not end."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from hangscope import hostnames
from hangscope.analyzers import alignment, control_flow, hosts, wording
from hangscope.analyzers.call import DEVICE, ROOTED
from hangscope.analyzers.cause import LET_IT_FINISH, Cause
from hangscope.analyzers.graph import Meeting, WaitGraph
from hangscope.analyzers.thread import ThreadNode
from hangscope.model.diagnosis import Confidence
from hangscope.plugins.collectives.mismatch import explain_mismatch
from hangscope.plugins.collectives.rendezvous import unformed

_MOST_ADDRESSES = 3
_LONG_KERNEL = 60.0  # seconds


def explain_live_meeting(meeting: Meeting, graph: WaitGraph) -> Cause | None:
    is_foreign = meeting.call.has_own_rules or meeting.first.job.is_post_mortem
    return None if is_foreign else explain_full_meeting(meeting, graph)


def explain_full_meeting(meeting: Meeting, graph: WaitGraph) -> Cause | None:
    threads, call = list(meeting.calls), meeting.call
    if meeting.is_transferring:
        return None
    if any(thread.process.unanswered for thread in threads):
        return stalled([meeting], "likely")
    if any(call.operation == DEVICE for call in meeting.calls.values()):
        if len(threads) == len(call.group.ranks):
            return stalled([meeting], "possible")
        return _counts_differ(threads, graph) if _awaited(threads, graph) else None
    if call.is_rendezvous:
        return unformed(meeting)
    if call.group.is_queued and call.group.is_recorded:
        return _unfinished_on_gpu(meeting, graph)
    sites = alignment.by_path([thread for thread in threads if thread.frames] or threads)
    if not call.is_point_to_point and not all(
        control_flow.belong_together(sites[0][0], other[0]) for other in sites[1:]
    ):
        return explain_mismatch([{a: meeting.calls[a] for a in site} for site in sites], "likely")
    return stalled([meeting], "possible")


def _awaited(threads: Sequence[ThreadNode], graph: WaitGraph) -> bool:
    return any(graph.waiters.get(thread) for thread in threads)


def _counts_differ(behind: Sequence[ThreadNode], graph: WaitGraph) -> Cause:
    """Python runs ahead of its GPU, so a victim's count may be the higher or the lower."""
    return Cause(
        "collective-stalled",
        "possible",
        [],
        lambda _, waiting: f"{waiting.waits} for the GPU, after different numbers of collectives",
        evidence=[
            f"{wording.subject(behind).has} issued the fewest, which does not show who is wrong",
            "the operations themselves could not be read",
        ],
        help=["every rank must make the same collectives; its Flight Recorder shows which differ"],
        roots=[m for thread in behind if (m := graph.meeting_of(thread))],
    )


def _unfinished_on_gpu(meeting: Meeting, graph: WaitGraph) -> Cause | None:
    """Issued by all is not begun by all: it may lie behind a long kernel on any of them."""
    call, job = meeting.call, meeting.first.job
    if not call.is_point_to_point and len(meeting.calls) < len(call.group.ranks):
        cause = Cause(
            "slow-rank",
            "possible",
            list(meeting.calls),
            lambda who, _: f"the GPU of {who} has not got through {call}, and its peers' have",
            help=[LET_IT_FINISH],
        )
    else:
        cause = stalled([meeting], "possible")
        cause.evidence = ["their operations agree; a long kernel on any one GPU looks the same"]
        cause.help = ["if it stays so, run with NCCL_DEBUG=INFO, and CUDA_LAUNCH_BLOCKING=1"]
        if root := ROOTED.get(call.operation or ""):
            cause.help.insert(0, f"check that all ranks pass the same `{root}`: it is not recorded")
    ages = [own.group.open_for for own in meeting.calls.values()]
    is_young = any(age is not None and age < _LONG_KERNEL for age in ages) and not job.is_overdue
    cause.status = "inconclusive" if is_young else "slow" if cause.culprits else "hang"
    return cause


def stalled(meetings: Sequence[Meeting], confidence: Confidence) -> Cause:
    threads = [thread for meeting in meetings for thread in meeting.calls]
    labels = {call.label for meeting in meetings for call in meeting.calls.values()}
    place = next(iter(labels)) if len(labels) == 1 else "communication"
    silent = sorted({a.rpartition(":")[0] for thread in threads for a in thread.process.unanswered})
    evidence, advice = [], "check that all ranks pass tensors of the same shape and dtype"
    names = {thread.process.host for thread in threads} - {""}
    between = ""
    if links := _cut_links(threads):
        between, checked = _name_links(links)
        evidence.append(f"TCP data {between} goes unacknowledged")
        advice = f"check {checked}"
    elif silent:
        senders = wording.subject([thread for thread in threads if thread.process.unanswered])
        peers = ", ".join(silent[:_MOST_ADDRESSES]) + ", …" * (len(silent) > _MOST_ADDRESSES)
        evidence.append(f"TCP data from {senders} to {peers} goes unacknowledged")
        advice = "check the link and firewall between those hosts"
    elif any(meeting.call.operation == DEVICE for meeting in meetings):
        evidence.append("NCCL calls return at once, so these lines only show where Python waits")
        advice += ", then run with NCCL_DEBUG=INFO"
    elif len(names) > 1:
        advice += f", then the links between {hostnames.fold(names)}"
    return Cause(
        "collective-stalled",
        confidence,
        [],
        lambda _, waiting: (
            f"{waiting} have all reached {place}, and "
            + (f"nothing gets through {between}" if between else "it does not complete")
        ),
        evidence=evidence,
        help=[advice],
        roots=meetings,
        fault="network" if links or silent else None,
        bad_hosts=_hub(links),
    )


def _hub(links: Sequence[tuple[str, str]]) -> list[str]:
    """The one host that several cut links have in common."""
    return sorted(set(links[0]).intersection(*links)) if len(links) > 1 else []


def _cut_links(threads: Sequence[ThreadNode]) -> list[tuple[str, str]]:
    """The pairs of hosts of which one sends to the other in vain."""
    owners, links = hosts.hosts_by_address(threads[0].job), set()
    for thread in threads:
        for address in thread.process.unanswered:
            own, peer = thread.process.host, owners.get(hosts.address_of(address))
            if peer and peer != own:
                links.add(
                    (min(own, peer, key=hostnames.order), max(own, peer, key=hostnames.order))
                )
    return sorted(links)


def _name_links(links: Sequence[tuple[str, str]]) -> tuple[str, str]:
    """Where they are, and what to check."""
    ends = Counter(host for link in links for host in link)
    hub, count = ends.most_common(1)[0]
    if len(links) == 1:
        where = f"between {links[0][0]} and {links[0][1]}"
        return where, f"the link and firewall {where}"
    if count == len(links):
        where = f"between {hub} and {hostnames.fold(ends.keys() - {hub}, 24)}"
        return where, f"the network interface, cable and firewall of {hub}, which all these share"
    return f"among {hostnames.fold(ends, 24)}", "the switches and firewalls between those hosts"
