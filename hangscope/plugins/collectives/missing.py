"""Ranks that the files of a dead job show to be missing from an operation.

Files say less than a live process does. A rank of which they say nothing may be the cause, or one
more victim that was ended before it could speak; so such ranks are weighed together.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from hangscope.analyzers import wording
from hangscope.analyzers.call import DEVICE
from hangscope.analyzers.cause import LET_IT_FINISH, Cause
from hangscope.analyzers.context import waiting_meeting
from hangscope.analyzers.graph import Meeting, MissingRank, WaitGraph
from hangscope.analyzers.job import Job
from hangscope.analyzers.log_rules import quote
from hangscope.analyzers.motion import Motion
from hangscope.analyzers.node import Node
from hangscope.analyzers.rules import Inquiry
from hangscope.analyzers.thread import ThreadNode
from hangscope.analyzers.wording import Suspect
from hangscope.model.diagnosis import Confidence

_FEW = 4  # silent ranks are named only if they are at most one in this many


def review_files(inquiry: Inquiry) -> list[Cause] | None:
    job, graph, causes, unexplained = inquiry
    if not job.is_post_mortem:
        return None
    named = [cause for cause in causes if cause.culprits]
    ends = [end for end in unexplained if isinstance(end, Suspect)]
    named += _explain_missing(ends, job, graph, has_cause=bool(named))
    return named or causes


def _explain_missing(
    ends: Sequence[Suspect], job: Job, graph: WaitGraph, *, has_cause: bool
) -> list[Cause]:
    """`ends` wait for nothing, and no other rule explains them."""
    awaited = {
        suspect: meeting for suspect in ends if (meeting := waiting_meeting(suspect, graph)[0])
    }
    shown = {p: sign for p, meeting in awaited.items() if (sign := _sign(p, meeting))}
    waiting = sum(isinstance(node, ThreadNode) for node in graph.waits)
    if len(shown) > waiting and all(sign == "stack" for sign in shown.values()):
        shown = {}  # on a GPU, victims stand at lines of their own too
    if shown:
        return [
            _absent(suspect, awaited[suspect], sign, len(shown), waiting)
            for suspect, sign in shown.items()
            if isinstance(suspect, ThreadNode)
        ]
    if has_cause or not awaited:
        return []
    suspects = _suspects(list(awaited), job, graph)
    if suspects:
        return [_silent(suspects, awaited[suspects[0]], job)]
    return [undecided(list(dict.fromkeys(awaited.values())), list(awaited), job)]


def _sign(suspect: Suspect, meeting: Meeting) -> str | None:
    """What shows that it is not in the operation, if anything does."""
    if isinstance(suspect, MissingRank):
        return None
    if any(event.kind == "absent" for event in suspect.process.log):
        return "named"
    own = None if suspect.rank is None else suspect.job.group_of(suspect.rank, meeting.call.group)
    if "dump" in suspect.process.origins or (own and own.count is not None):
        return "count"
    return "stack" if suspect.has_stack else None


def _absent(thread: ThreadNode, meeting: Meeting, sign: str, absent: int, waiting: int) -> Cause:
    label, evidence, is_minority = meeting.call.label, [], absent <= waiting
    if thread.motion is Motion.ADVANCING:
        return Cause(
            "slow-rank",
            "possible",
            [thread],
            lambda culprits, waiting: f"{waiting.waits} for {culprits}, which moved between dumps",
            help=[LET_IT_FINISH],
            status="slow",
        )
    if sign == "count":
        evidence.append("nothing is pending there, so no other rank's collective holds it up")
    if not is_minority:
        evidence.append(f"those that wait are the fewer: {label} may be theirs alone")
    is_sure = is_minority and (sign != "stack" or thread.job.has_timed_out)
    if sign == "count" and absent > 1 and meeting.call.group.backend == "gloo":
        evidence.append("gloo records no send or recv, so one of these may wait for another")
        is_sure = False
    advice = "see the end of its own log for what it was doing"
    if thread.frames:
        advice = f"find out why this line does not return; its rank must go on to {label}"
    return Cause(
        "rendezvous-incomplete" if meeting.call.is_rendezvous else "rank-absent",
        "likely" if is_sure else "possible",
        [thread],
        lambda culprits, others: f"{culprits} did not reach {label}, and {others} waited",
        evidence=evidence,
        help=[advice],
    )


def _suspects(silent: Sequence[Suspect], job: Job, graph: WaitGraph) -> list[Suspect]:
    """Those that some operation lacks alone; failing that, that it lacks together."""
    if job.has_logged("folded"):
        return []
    if _has_only_lost_peers(job):  # then whoever was still there to be ended did not cause it
        silent = [suspect for suspect in silent if not _was_closed(suspect)]
    unheard = set[Node](silent)
    lacked = [
        [suspect for suspect in wait.on if suspect in unheard]
        for node, wait in graph.waits.items()
        if isinstance(node, Meeting) and not any(target in graph.waits for target in wait.on)
    ]
    lone = {suspects[0] for suspects in lacked if len(suspects) == 1}
    chosen = lone or {suspect for suspects in lacked for suspect in suspects} or unheard
    suspects = [suspect for suspect in silent if suspect in chosen]
    is_few = len(wording.ranks_of(suspects)) <= max(1, len(job.world) // _FEW)
    # Where most ranks are unheard, each of them may wait for another.
    heard = {node.rank for node in graph.waits if isinstance(node, ThreadNode)}
    is_enough = 2 * len(heard) >= len(job.world) or _has_only_lost_peers(job)
    # One voice, in an unknown call, does not even show that the silent rank has a part in it.
    is_enough &= len(heard) > 1 or any(m.call.operation != DEVICE for m in graph.meetings)
    return suspects if is_few and is_enough else []


def _has_only_lost_peers(job: Job) -> bool:
    return job.has_logged("peer lost") and not job.has_logged("timeout", "gave up", "cancelled")


def _was_closed(suspect: Suspect) -> bool:
    return isinstance(suspect, ThreadNode) and any(e.kind == "closing" for e in suspect.process.log)


def _silent(suspects: Sequence[Suspect], meeting: Meeting, job: Job) -> Cause:
    if _has_only_lost_peers(job):
        return Cause(
            "rank-exited",
            "likely" if len(suspects) == 1 else "possible",
            suspects,
            lambda culprits, waiting: (
                f"{culprits} left without an error, and {waiting} lost contact"
            ),
            evidence=["the others lost a connection, and none of them timed out"],
            help=["a rank may only return or exit once all ranks have made their last collective"],
            status="failed",
        )
    silence = "left no dump" if job.has_dumps else "never reported"
    label = meeting.call.label + (f" #{meeting.call.number}" if meeting.call.number else "")
    confidence: Confidence = (
        "likely" if len(suspects) == 1 and len(meeting.calls) > 1 else "possible"
    )
    return Cause(
        "rendezvous-incomplete" if meeting.call.is_rendezvous else "rank-absent",
        confidence,
        suspects,
        lambda culprits, waiting: f"{waiting} waited in {label} for {culprits}, which {silence}",
        evidence=list(_about_silence(suspects)),
        help=[],
    )


def _about_silence(suspects: Sequence[Suspect]) -> Iterator[str]:
    them = wording.subject(suspects)
    events = {e.kind for p in suspects if isinstance(p, ThreadNode) for e in p.process.log}
    alive = f"{them.verb('was', 'were')} alive until the launcher ended the job, and " * (
        "closing" in events
    )
    yield f"{them} {alive}probably never entered it; these files cannot confirm that"
    if "watchdog stuck" in events:
        yield "its NCCL watchdog was stuck too, as it is behind a CUDA call or a held GIL"
    logs = (suspect.process.log for suspect in suspects[:1] if isinstance(suspect, ThreadNode))
    errors = [e for log in logs for e in log if e.kind in ("traceback", "trouble", "stall")]
    yield from (f"its last complaint, {quote(event)}" for event in errors[-1:])


def undecided(meetings: Sequence[Meeting], candidates: Sequence[Suspect], job: Job) -> Cause:
    """A wait is proven, and nothing shows whose fault it was."""
    label = meetings[0].call.label
    whom, them = ", and the files do not say for whom", wording.subject(candidates)
    evidence = [f"it can be any of {them}"] if candidates else []
    if len(candidates) == 1 and not them.is_plural:
        whom = f" for {them}, which may have waited in turn"
        evidence = [f"too few ranks reported to tell whether {them} is the cause or a victim"]
    if job.has_logged("folded"):
        evidence.append("Ray has folded like lines into one; set RAY_DEDUP_LOGS=0")
    if _has_only_lost_peers(job):
        return Cause(
            "rank-exited",
            "possible",
            [],
            lambda _, waiting: f"{waiting} lost a peer in {label}, and the files do not say which",
            evidence=evidence,
            help=["look for the rank that ended first, in the logs of all hosts"],
            status="failed",
            roots=meetings,
        )
    return Cause(
        "rendezvous-incomplete" if meetings[0].call.is_rendezvous else "rank-absent",
        "possible",
        [],
        lambda _, waiting: f"{waiting} waited in {label}{whom}",
        evidence=evidence,
        help=[],
        roots=meetings,
    )
