"""What torch.distributed and gloo print. Holds for torch 1.13 to 2.16."""

from __future__ import annotations

import re

from hangscope.forms import Form

# `[PG 1 Rank 1]`, `[PG 0 (default_pg) Rank 1]`, `[PG ID 0 PG GUID 0(default_pg) Rank 1]`, or
# `[Rank 1]`. The rank is local to the group, and so is an id; only a name is the same for all.
GROUP_TAG = re.compile(
    r"\[(?:PG\s*(?:ID\s*\d+\s*PG\s*GUID\s*(?P<group>\w+)|(?P<group_id>\w+))"
    r"\s*(?:\((?P<description>[^()]*)\))?\s*)?Rank\s*(?P<member>\d+)\]"
)
HOOKED_TAG = re.compile(r"\[TC\]\[rank=(?P<member>\d+)\]\[name=(?P<group>\w+)\]")  # since 2.15
_COUNTS = (
    r"[Ll]ast enqueued (?:NCCL )?work: (?P<enqueued>-?\d+),"
    r".{0,90}?last completed(?: NCCL)?(?: work)?: (?P<completed>-?\d+)"
)
_WORK = (
    r"WorkNCCL\((?:SeqNum=(?P<number>\d+), )?OpType=(?P<operation>\w+),"
    r"(?: NumelIn=(?P<elements>\d+),)?(?:.{0,80}?Timeout\(ms\)=(?P<timeout>\d+))"
)
_FINGERPRINT = (
    r"Rank (?P<{0}member>\d+) is running collective: CollectiveFingerPrint\("
    r"(?:SequenceNumber=(?P<{0}number>\d+),? )?OpType=(?P<{0}operation>\w+)"
    r"(?:, TensorShape=\[(?P<{0}shape>[\d,\s]*)\], TensorDtypes=(?P<{0}dtype>\w+))?"
)
_RANKS = r"(?P<ranks>\d[\d,\s]*)"

FORMS = [
    Form("timeout", "collective operation timeout", f"collective operation timeout: {_WORK}"),
    Form("timeout", "timed out in blocking wait", _WORK),
    # Since torch 2.15 it says no more of the operation.
    Form("timeout", "Operation timed out after", r"\[TC\].{0,80}out after (?P<timeout>\d+) ms", 1),
    Form("timeout", "due to timeout - ", r"\[TC\].{0,80}Aborting process", 1),
    Form(
        "progress", "ast enqueued", rf"(?:(?:work|sequence id): (?P<number>\d+).{{1,20}})?{_COUNTS}"
    ),
    Form("watchdog stuck", "watchdog got stuck for"),
    Form("watchdog stuck", "Heartbeat monitor timed out"),
    Form("gave up", "Timed out waiting", r"Timed out waiting (?P<timeout>\d+)ms for \w+ operation"),
    Form("gave up", "collective operation timeout"),  # cut short, or retyped
    Form("gave up", "Received a dump signal"),
    Form("gave up", "Terminating the process after attempting to dump"),
    Form("gave up", "timeout caused pair closure"),
    Form("gave up", "NCCL communicator was aborted"),
    Form("gave up", "is setting up NCCL communicator"),
    Form("gave up", "successfully reached monitoredBarrier"),
    Form(
        "aborted",
        "terminated with exception: CUDA error",
        r"with exception: (?P<exception>CUDA error): (?P<message>.{1,200})",
        lines=1,
    ),
    Form(
        "aborted",
        "Memory access fault by GPU",  # ROCm
        r"(?P<exception>Memory access fault) (?P<message>by GPU.{1,200})",
        lines=1,
    ),
    Form("peer lost", "Socket recv failed while polling"),
    Form("peer lost", "DistNetworkError: Broken pipe"),
    Form("peer lost", "Connection closed by peer"),
    Form("peer lost", "Connection reset by peer", r"gloo.{0,200}Connection reset by peer"),
    Form("peer lost", "Broken pipe", r"gloo.{0,200}Broken pipe"),
    Form("peer lost", "Failed to recv, got 0 bytes"),
    Form("peer lost", "remote process exited or there was a network error"),
    Form("absent", "failed to pass monitoredBarrier", rf"Ranks? {_RANKS}failed to pass"),
    Form("absent", "didn't join collective", rf"\[{_RANKS}\] finished collective"),
    Form("absent", "are the lagging ranks", rf"ranks \[{_RANKS}\] are the lagging"),
    Form(
        "mismatch",
        "mismatch between collectives",
        rf"{_FINGERPRINT.format('')}(?:.{{0,600}}?but {_FINGERPRINT.format('other_')})?",
    ),
    Form("sizes differ", "op.preamble.length <= op.nbytes"),
    Form("sizes differ", "essage truncated : receiv"),
    Form("not met", "clients joined", r"(?P<joined>\d+)/(?P<size>\d+) clients joined"),
    Form("not met", "in store based barrier", r"Timed out.{0,200}?world_size=(?P<size>\d+)"),
    Form("not met", "client socket has timed out"),
    Form("not met", "RendezvousTimeoutError", r"(^|\.)RendezvousTimeoutError($|:)"),
    Form("not met", "wait timeout after"),
    Form("size", "connected peer ranks is", r"connected peer ranks is : (?P<peers>\d+)", lines=1),
]
