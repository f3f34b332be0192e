"""What NCCL itself prints, from 2.7 to 2.30."""

from __future__ import annotations

from hangscope.analyzers.meanings import Meaning, Weight
from hangscope.forms import Form

_PEER = r"(?P<peer>[\w.:%-]{2,80}?)(?:<\d+>|(?=\s))"
_CONNECT = rf"(?i:connect) to {_PEER} (?:failed :|returned)[\s\d(]*"
_UNREACHABLE = "No route to host|Network is unreachable|Connection timed out|Software caused"
_FLUSHED = r"(?:5\b|IBV_WC_WR_FLUSH_ERR)"  # what follows an error, on all other queues

FORMS = [
    *(
        Form("unreachable", needle, rf"{_CONNECT}(?P<error>{_UNREACHABLE})")
        for needle in _UNREACHABLE.split("|")
    ),
    Form("refused", "Connection refused", rf"{_CONNECT}Connection refused"),
    Form(
        "refused, nameless",
        "Connection refused",
        r"socket\w+: connect returned Connection refused, exc",
    ),
    Form(
        "refused, nameless", "Connect: exceeded", r"socket\w+Connect: exceeded (retries|timeouts)"
    ),
    Form(
        "bad completion",
        "Got completion",
        rf"completion from peer {_PEER} with (?:error |status=)(?!\s*{_FLUSHED})(?P<error>\w+)",
    ),
    Form(
        "link down",
        "async",
        r"NET/IB : .{0,40}async (?:fatal )?event.{0,120}?:"
        r" (?P<error>port error|.{0,30}(?:fatal|catastrophic).{0,10})",
    ),
    Form(
        "bad completion, nameless",
        "Got completion",
        rf"completion with error (?!\s*{_FLUSHED})(?P<error>\d+)",
    ),
    Form("no route", "ibv_modify_qp failed", r"with (?:error|\d+) (?P<error>[A-Za-z\s]{1,40})", 1),
    Form("closed", "closed by remote peer", rf"Connection closed by remote peer {_PEER}"),
    Form("sizes differ", "collective mismatch error"),
    Form("sizes differ", "message truncated : receiving"),
    Form(
        "communicator",
        "Init COMPLETE",
        r"rank (?P<member>\d+) n[rR]anks (?P<size>\d+)(?: nNodes \d+)?",
        lines=1,
    ),
    Form("address", "Bootstrap", r"Bootstrap : Using \S+?:(?P<peer>[\d.]+)<", lines=1),
    Form(
        "issued",
        ": opCount ",
        r"(?P<operation>\w+): opCount (?P<number>[\da-f]+) sendbuff \S+ recvbuff \S+ count"
        r" (?P<elements>\d+) datatype (?P<dtype>\d+).{0,60}?\[nranks=(?P<members>\d+)\]",
        lines=1,
    ),
    Form("finished", "Destroy COMPLETE", lines=1),
]
_INTERFACE = (
    "check that NCCL_SOCKET_IFNAME names an interface that all hosts share, and the firewall"
)
_FABRIC = (
    "if no rank had died, check both hosts' links with `ibstat`; "
    "on RoCE, from NCCL 2.21, unset NCCL_IB_GID_INDEX"
)
_ENDED = "see whether the rank there had ended, in its own log; if not, check the firewall"
MEANINGS = [
    Meaning(
        "unreachable",
        Weight.OVER_SUSPECTS,
        "network-fault",
        "failed",
        "likely",
        "NCCL could not connect to {peer}: {error}",
        _INTERFACE,
        "network",
    ),
    Meaning(
        "bad completion",
        Weight.OVER_SUSPECTS,
        "network-fault",
        "failed",
        "likely",
        "an InfiniBand transfer with {peer} failed, with status {error}",
        _FABRIC,
        "network",
    ),
    Meaning(
        "bad completion, nameless",
        Weight.OVER_SUSPECTS,
        "network-fault",
        "failed",
        "possible",
        "an InfiniBand transfer failed, with status {error}",
        _FABRIC,
        "network",
    ),
    Meaning(
        "no route",
        Weight.OVER_SUSPECTS,
        "network-fault",
        "failed",
        "possible",
        "an InfiniBand connection could not be set up: {error}",
        _FABRIC,
        "network",
    ),
    Meaning(
        "link down",
        Weight.OVER_NAMELESS,
        "network-fault",
        "failed",
        "possible",
        "an InfiniBand adapter reported: {error}",
        _FABRIC,
        "network",
    ),
    Meaning(
        "refused",
        Weight.OVER_SUSPECTS,
        "network-fault",
        "failed",
        "possible",
        "NCCL's connection to {peer} was refused",
        _ENDED,
    ),
    Meaning(
        "refused, nameless",
        Weight.OVER_SUSPECTS,
        "network-fault",
        "failed",
        "possible",
        "NCCL's connection to a peer was refused, or never answered",
        _ENDED,
    ),
    Meaning(
        "closed",
        Weight.FAILURE,
        "rank-exited",
        "failed",
        "possible",
        "a rank on {peer} closed its connections, as one does that has ended",
        "see the end of the logs of the ranks there",
    ),
    Meaning(
        "ras silent",
        Weight.OVER_SUSPECTS,
        "rank-absent",
        "hang",
        "likely",
        "pid {pid} on {peer} does not answer NCCL's RAS service",
        "see whether that process, or its host, is still there",
    ),
]
