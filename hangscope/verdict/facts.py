"""What a capture says of its job and of why it was made, apart from any diagnosis."""

from __future__ import annotations

from collections import defaultdict

from hangscope.analyzers.job import Job
from hangscope.model.diagnosis import IncidentFacts, JobFacts


def job_facts(job: Job) -> JobFacts:
    capture, leads = job.capture, [lead.process for lead in job.leads]
    versions: dict[str, dict[str, None]] = defaultdict(dict)
    for own in {id(process.versions): process.versions for process in leads}.values():
        for name, version in own.items():
            versions[name][version] = None
    # A spawned rank's own command says nothing.
    family = [*leads[:1], *(a for process in leads[:1] for a in job.ancestors(process))]
    commands = (
        p.command for p in family if p.command and "--multiprocessing-fork" not in p.command
    )
    variables = leads[0].environment if leads else {}
    array = [variables.get(f"SLURM_ARRAY_{part}_ID", "") for part in ("JOB", "TASK")]
    ray = next((p.ray.job for p in leads[:1] if p.ray and p.ray.job), None)
    return JobFacts(
        captured_at=min(filter(None, (host.captured_at for host in capture.hosts)), default=None),
        command=next(commands, []),
        hosts=[host.name for host in capture.hosts if host.name],
        versions={name: ", ".join(sorted(versions[name])) for name in sorted(versions)},
        id="_".join(array) if all(array) else variables.get("SLURM_JOB_ID") or ray,
    )


def incident_facts(job: Job) -> IncidentFacts | None:
    if (incident := job.incident) is None:
        return None
    return IncidentFacts(
        incident.trigger, round(incident.silence, 1), incident.step, incident.action
    )
