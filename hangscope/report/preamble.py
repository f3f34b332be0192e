"""What a bug report begins with."""

from __future__ import annotations

import shlex

from hangscope import hostnames
from hangscope.analyzers.wording import duration
from hangscope.model.diagnosis import Diagnosis

_TRIGGERS = {"request": "on request", "signal": "on SIGTERM", "crash": "as a rank failed"}
_ACTIONS = {"killed": "; the job was ended", "restarted": "; its ranks were ended, to be restarted"}


def stall(seconds: float) -> str:
    return f"no progress for at least {duration(seconds)}"


def preamble(diagnosis: Diagnosis) -> list[tuple[str, str]]:
    """Return the known facts of the job, such as its command and hosts, as labels and values."""
    job, incident, cause = diagnosis.job, diagnosis.incident, ""
    if incident:
        cause = _TRIGGERS.get(
            incident.trigger, f"after {duration(incident.silence)} without progress"
        )
        cause += f", at step {incident.step}" * (incident.step is not None)
        cause += _ACTIONS.get(incident.action, "")
    when = (job.captured_at or "").replace("T", " ").replace("+00:00", " UTC")
    facts = {
        "When": ", ".join(filter(None, [when, cause])),
        "Stall": stall(diagnosis.stalled_for) if diagnosis.stalled_for and not incident else "",
        "Command": shlex.join(job.command).replace("'***'", "***"),
        "Job": job.id or "",
        "Hosts": hostnames.fold(job.hosts, 200) if job.hosts else "",
        "Versions": "; ".join(f"{name} {version}" for name, version in job.versions.items()),
    }
    return [(label, value) for label, value in facts.items() if value]
