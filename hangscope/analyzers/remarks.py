"""What a job has said of its devices: in its logs, or in an error that it still holds."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

from hangscope.analyzers.actor import Actor
from hangscope.analyzers.job import Job
from hangscope.device_messages import MESSAGES, recognise

_KINDS = {message.kind for message in MESSAGES}


@dataclass(frozen=True)
class Remark:
    speaker: Actor | None
    text: str
    fields: dict[str, str]
    place: str = ""  # `job.log:17`, where it is from a log

    def number(self, field: str) -> int | None:
        value = self.fields.get(field, "")
        return int(value) if value.isdecimal() and len(value) < 10 else None

    def cite(self, saying: str) -> str:
        return f"{self.place}: {saying}" if self.place else saying


Remarks = dict[str, list[Remark]]


def remarks_of(job: Job) -> Remarks:
    """By kind, those of logs first."""
    found: Remarks = defaultdict(list)
    for process, event in job.log:
        if event.kind in _KINDS:
            speaker = job.main(process) if process else None
            found[event.kind].append(Remark(speaker, event.text, event.fields, event.place))
    for process in job.capture.processes:
        texts = [process.crash.message if process.crash else process.exception_message]
        texts += process.accelerator.backend_errors if process.accelerator else []
        for text in filter(None, texts):
            for kind, fields in recognise(text):
                found[kind].append(Remark(job.main(process), text, fields))
    return found


def speakers(remarks: list[Remark]) -> list[Actor]:
    return list(dict.fromkeys(remark.speaker for remark in remarks if remark.speaker))


def has_raised(actor: Actor) -> bool:
    return bool(actor.process.crash or actor.process.exception)
