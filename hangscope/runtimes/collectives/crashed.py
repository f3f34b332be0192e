"""A rank that failed, captured before its launcher ended the others."""

from __future__ import annotations

import re

from hangscope.analyzers import wording
from hangscope.analyzers.cause import Cause
from hangscope.analyzers.context import waiting_meeting
from hangscope.analyzers.graph import WaitGraph
from hangscope.analyzers.job import Job
from hangscope.analyzers.thread import ThreadNode
from hangscope.analyzers.wording import Party
from hangscope.model.capture import Crash
from hangscope.runtimes.any_log.logs import TIMEOUT

_OF_GPU = re.compile(r"uncorrectable (ECC|NVLink) error|fallen off the bus")
# These may as well come from the machine, or from what surrounds it.
_UNCLEAR = re.compile(r"CUDA error|CUBLAS|NCCL|Errno|OSError|Connection|Timeout|killed by signal")
_OWN_WAIT = re.compile(
    r"DataLoader|(Read|Write|Connect\w*)Timeout|TimeoutExpired|HTTP|URL|Errno|(?i:\block|socket)"
)
# These come to a rank when another one, or that one's GPU, has failed.
_MAY_FOLLOW = re.compile(
    r"BrokenPipe|ConnectionReset|EOFError|exited unexpectedly|killed by signal: (Term|Abort)"
    r"|peer GPU memory|unspecified launch failure"
)


def explain_crash(party: Party, graph: WaitGraph) -> Cause | None:
    """A rank whose error came from a collective waits in the graph, and never gets here."""
    if (
        not isinstance(party, ThreadNode)
        or not party.is_main
        or (crash := party.process.crash) is None
    ):
        return None
    if party.failed_in_communication or (_may_follow(crash) and _has_plain_crash(party.job)):
        return None
    may_have_waited = party.job.is_post_mortem and _gave_up_on_something(crash)
    if may_have_waited and not waiting_meeting(party, graph)[0]:
        return None
    if may_have_waited:
        how, evidence = f"raised {crash.kind}", [f"{crash.kind}: {crash.message}"]
        advice = "see what it waited for: if that was another rank, look there"
    elif crash.kind:
        how, evidence = (
            f"raised {crash.kind}",
            [f"{crash.kind}: {crash.message}"] * bool(crash.message),
        )
        advice = "fix that error; the timeouts and broken connections of other ranks follow from it"
    else:
        status = party.process.exit_status
        how = "ended first" if status is None else wording.ended(status)
        evidence = ["the job failed after that"] * (status is None)
        if status in (None, -6):
            evidence.append("gloo also aborts a rank when a peer sends it a tensor of another size")
        advice = "see the end of its log; `dmesg` shows an out-of-memory kill or a segfault"
    is_of_gpu = _OF_GPU.search(crash.message) is not None
    is_unclear = _UNCLEAR.search(f"{crash.kind} {crash.message}")
    is_sure = (crash.kind or party.process.exit_status) and not may_have_waited
    return Cause(
        "rank-exited",
        "confirmed" if is_sure else "possible",
        [party],
        lambda culprits, _: f"{culprits} {how.replace('was ', culprits.verb('was ', 'were '))}",
        evidence=evidence,
        help=[advice],
        status="failed",
        fault="gpu" if is_of_gpu else "code" if crash.kind and not is_unclear else None,
        bad_hosts=[party.process.host] * is_of_gpu,
    )


def _gave_up_on_something(crash: Crash) -> bool:
    """A timeout that names nothing of the rank's own may have been a wait for another rank."""
    error = f"{crash.kind} {crash.message}"
    return bool(TIMEOUT.search(error)) and not _OWN_WAIT.search(error)


def _may_follow(crash: Crash) -> bool:
    return _MAY_FOLLOW.search(f"{crash.kind} {crash.message}") is not None


def _has_plain_crash(job: Job) -> bool:
    def is_plain(lead: ThreadNode) -> bool:
        crash = lead.process.crash
        if not (crash and crash.kind) or lead.failed_in_communication:
            return False
        return not (_may_follow(crash) or _gave_up_on_something(crash))

    return job.remembered(_has_plain_crash, lambda: any(map(is_plain, job.leads)))
