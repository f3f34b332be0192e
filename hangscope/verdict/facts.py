"""What a capture says of its job and of why it was made, apart from any diagnosis."""

from __future__ import annotations

from collections import defaultdict

from hangscope.analyzers.job import Job
from hangscope.model.diagnosis import IncidentFacts, JobFacts
from hangscope.plugins.ray.facts import RAY_PROCESS


def job_facts(job: Job) -> JobFacts:
    capture, main_threads = job.capture, [main.process for main in job.main_threads]
    versions: dict[str, dict[str, None]] = defaultdict(dict)
    for own in {id(process.versions): process.versions for process in main_threads}.values():
        for name, version in own.items():
            versions[name][version] = None
    # A spawned rank's own command says nothing.
    family = [
        *main_threads[:1],
        *(a for process in main_threads[:1] for a in job.ancestors(process)),
    ]
    commands = (
        p.command for p in family if p.command and "--multiprocessing-fork" not in p.command
    )
    variables = main_threads[0].environment if main_threads else {}
    array = [variables.get(f"SLURM_ARRAY_{part}_ID", "") for part in ("JOB", "TASK")]
    ray = next((r.job for p in main_threads[:1] if (r := p.fact(RAY_PROCESS)) and r.job), None)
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
