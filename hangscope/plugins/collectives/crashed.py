"""A rank that failed, captured before its launcher ended the others."""

from __future__ import annotations

import re

from hangscope.analyzers import wording
from hangscope.analyzers.cause import Cause
from hangscope.analyzers.context import waiting_meeting
from hangscope.analyzers.graph import WaitGraph
from hangscope.analyzers.job import Job
from hangscope.analyzers.rules import Inquiry
from hangscope.analyzers.thread import ThreadNode
from hangscope.analyzers.wording import Suspect
from hangscope.model.capture import ABORTED, Crash
from hangscope.plugins.any_log.logs import TIMEOUT
from hangscope.plugins.collectives import errors

_OF_GPU = re.compile(r"uncorrectable (ECC|NVLink) error|fallen off the bus")
# These may as well come from the machine, or from what surrounds it.
_UNCLEAR = re.compile(r"CUDA error|CUBLAS|NCCL|Errno|OSError|Connection|Timeout|killed by signal")


def explain_crash(suspect: Suspect, graph: WaitGraph) -> Cause | None:
    """A rank whose error came from a collective waits in the graph, and never gets here."""
    if (
        not isinstance(suspect, ThreadNode)
        or not suspect.is_main
        or (crash := suspect.process.crash) is None
    ):
        return None
    job, status = suspect.job, suspect.process.exit_status
    if suspect.failed_in_communication or (errors.may_be_sequel(crash) and _has_plain_crash(job)):
        return None
    may_have_waited = job.is_post_mortem and errors.may_have_waited(crash, status)
    if may_have_waited and not (waiting_meeting(suspect, graph)[0] or _is_only_abort(suspect)):
        return None
    if crash.kind:
        how, evidence = f"raised {crash.kind}", [crash.text] * bool(crash.message)
        advice = "fix that error; the timeouts and broken connections of other ranks follow from it"
        advice = "if it gave up on another rank, look there" if may_have_waited else advice
    else:
        how = "ended first" if status is None else wording.ended(status)
        evidence = ["the job failed after that"] * (status is None)
        if status in (None, ABORTED):
            evidence.append("gloo also aborts a rank when a peer sends it a tensor of another size")
        advice = "see the end of its log; `dmesg` shows an out-of-memory kill or a segfault"
    is_of_gpu = _OF_GPU.search(crash.message) is not None
    is_unclear = _UNCLEAR.search(crash.text)
    is_sure = (crash.kind or status) and not may_have_waited
    return Cause(
        "rank-exited",
        "confirmed" if is_sure else "possible",
        [suspect],
        lambda culprits, _: f"{culprits} {how.replace('was ', culprits.verb('was ', 'were '))}",
        evidence=evidence,
        help=[advice],
        status="failed",
        fault="gpu" if is_of_gpu else "code" if crash.kind and not is_unclear else None,
        bad_hosts=[suspect.process.host] * is_of_gpu,
    )


def review_nameless(inquiry: Inquiry) -> list[Cause] | None:
    """Ranks failed, and each of them may only have waited."""
    job, _, causes, _ = inquiry
    failed = [
        main for main in job.main_threads if main.process.crash and not main.failed_in_communication
    ]
    if causes or not (failed and job.is_post_mortem):
        return None
    crash, who = failed[0].process.crash or Crash(), wording.subject(failed)
    if job.has_logged("gave up") or TIMEOUT.search(crash.text):
        return None  # that is a hang
    how = f"raised {crash.kind}" if crash.kind else "aborted, as after a timeout of NCCL's"
    return [
        Cause(
            "rank-exited",
            "possible",
            [],
            lambda *_: f"{who} {how}, and the files do not say whose fault that was",
            evidence=[crash.text] * bool(crash.message),
            help=["pass the whole logs of all ranks; NCCL_DEBUG=WARN makes NCCL give its reasons"],
            status="failed",
        )
    ]


def _has_plain_crash(job: Job) -> bool:
    def is_plain(main: ThreadNode) -> bool:
        crash = main.process.crash
        if not (crash and crash.kind) or main.failed_in_communication:
            return False
        return not (errors.may_be_sequel(crash) or errors.may_have_waited(crash, None))

    return job.remembered(_has_plain_crash, lambda: any(map(is_plain, job.main_threads)))


def _is_only_abort(suspect: ThreadNode) -> bool:
    """Where several ranks time out, they abort together."""
    job = suspect.job
    count = job.remembered(
        _is_only_abort, lambda: sum(bool(t.process.crash) for t in job.main_threads)
    )
    return count == 1 and not (suspect.process.crash and suspect.process.crash.kind)
