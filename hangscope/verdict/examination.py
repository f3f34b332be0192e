"""From a capture to its diagnosis."""

from __future__ import annotations

from hangscope.analyzers import wording
from hangscope.analyzers.blame import find_causes
from hangscope.analyzers.graph import WaitGraph
from hangscope.analyzers.job import Job
from hangscope.analyzers.motion import Motion
from hangscope.analyzers.outlook import reason_not_to_kill
from hangscope.analyzers.waits import build_graph
from hangscope.model.capture import Capture
from hangscope.model.diagnosis import CONFIDENCES, Diagnosis, Finding
from hangscope.plugins.registry import RULES
from hangscope.verdict import post_mortem, whereabouts
from hangscope.verdict.facts import incident_facts, job_facts
from hangscope.verdict.findings import build_findings
from hangscope.verdict.gaps import describe_gaps
from hangscope.verdict.pace import add_pace
from hangscope.verdict.stack_groups import stack_groups
from hangscope.verdict.summary import without_cause
from hangscope.verdict.timeline import timeline

# The least time for which a thread must stand still to count as stuck.
STILL_SECONDS = 1.4
_STATUSES = ["failed", "hang", "slow", "inconclusive"]


def diagnose(capture: Capture) -> Diagnosis:
    return examine(capture)[0]


def examine(capture: Capture) -> tuple[Diagnosis, Job, WaitGraph]:
    """The diagnosis, with the job and the graph from which it was drawn."""
    diagnosis, job, graph = _for_hangs(capture)
    add_pace(diagnosis, job)
    diagnosis.job, diagnosis.incident = job_facts(job), incident_facts(job)
    return diagnosis, job, graph


def _for_hangs(capture: Capture) -> tuple[Diagnosis, Job, WaitGraph]:
    graph = build_graph(job := Job(capture, RULES))
    whole = judge(job, graph)
    if (
        whole.is_deadlock
        or whole.status == "failed"
        or job.watched <= STILL_SECONDS
        or not _has_moved(job)
    ):
        return whole, job, graph
    # The job may have come to a halt while it was watched. Having just seen it move, we need
    # more than a possibility to call that a hang, such as a host that fell silent meanwhile; and a
    # watchdog, which can wait, needs proof.
    late_graph = build_graph(late_job := Job(capture, RULES, STILL_SECONDS))
    lately = judge(late_job, late_graph)
    has_lost_host = any(host.is_lost for host in capture.hosts)
    is_likely = lately.status == "hang" and (
        lately.findings[0].confidence == "likely" or has_lost_host
    )
    can_wait = job.incident is not None and job.incident.trigger == "stall"
    is_better = lately.is_deadlock or (is_likely and whole.status != "hang" and not can_wait)
    return (lately, late_job, late_graph) if is_better else (whole, job, graph)


def _has_moved(job: Job) -> bool:
    return any(main.motion is not Motion.BLOCKED for main in (*job.main_threads, *job.pending_work))


def judge(job: Job, graph: WaitGraph | None = None) -> Diagnosis:
    graph = graph or build_graph(job)
    causes = find_causes(job, graph)
    findings = _root_causes(build_findings(causes, graph))
    whereabouts.annotate(findings, job)
    plain = findings[0] if findings else without_cause(job, graph)
    status, summary = plain.status, plain.summary
    if job.is_post_mortem:
        for finding in findings[:1]:
            post_mortem.annotate(finding, job)
    elif crashed := [main for main in job.main_threads if main.process.crash]:
        status = "failed"
        summary = summary if findings else f"{wording.subject(crashed)} failed to communicate"
    elif status == "hang" and not _is_long_enough(job, findings[0]):
        status = "inconclusive"
    for finding in findings[:1]:
        finding.status = status
    return Diagnosis(
        status=status,
        summary=summary,
        findings=findings,
        stack_groups=stack_groups(job, graph),
        timeline=timeline(job) if job.is_post_mortem else [],
        help=[] if findings else plain.help,
        gaps=describe_gaps(job, findings),
        reason_not_to_kill=reason_not_to_kill(job, graph, causes)
        if status == "hang" and job.incident
        else None,
    )


def _is_long_enough(job: Job, finding: Finding) -> bool:
    """A capture made in haste, before a job is ended, cannot turn a possibility into a hang."""
    return finding.confidence != "possible" or job.incident is None or job.watched >= STILL_SECONDS


def _root_causes(findings: list[Finding]) -> list[Finding]:
    # While one rank works, another that seems stuck may be waiting for its result, in a file say.
    if any(finding.status == "slow" for finding in findings):
        findings = [f for f in findings if f.status == "slow" or f.confidence != "possible"]
    # The others had no time to reach their waits, so only the failure is known to be a cause.
    if failures := [finding for finding in findings if finding.status == "failed"]:
        return failures
    if any(finding.status == "hang" for finding in findings):
        findings = [finding for finding in findings if finding.status == "hang"]
    return sorted(
        findings,
        key=lambda f: (
            _STATUSES.index(f.status),
            CONFIDENCES.index(f.confidence),
            -len(f.waiting_ranks),
        ),
    )
