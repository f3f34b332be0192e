"""What a job has said of its devices: in its logs, or in an error that it still holds."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

from hangscope.analyzers.job import Job
from hangscope.analyzers.thread import ThreadNode
from hangscope.log_patterns import recognise


@dataclass(frozen=True)
class ErrorMessage:
    speaker: ThreadNode | None
    text: str
    fields: dict[str, str]
    place: str = ""  # `job.log:17`, where it is from a log

    def number(self, field: str) -> int | None:
        value = self.fields.get(field, "")
        return int(value) if value.isdecimal() and len(value) < 10 else None

    def cite(self, saying: str) -> str:
        return f"{self.place}: {saying}" if self.place else saying


ErrorMessages = dict[str, list[ErrorMessage]]


def error_messages(job: Job) -> ErrorMessages:
    """Return the job's error messages by kind, with those from logs first."""
    return job.remembered(ErrorMessage, lambda: _gather(job))


def _gather(job: Job) -> ErrorMessages:
    found: ErrorMessages = defaultdict(list)
    kinds = {pattern.kind for pattern in job.rules.error_patterns}
    for process, event in job.log:
        if event.kind in kinds:
            speaker = job.main(process) if process else None
            found[event.kind].append(ErrorMessage(speaker, event.text, event.fields, event.place))
    for process in job.capture.processes:
        texts = [process.crash.message if process.crash else process.exception_message]
        texts += (text for rule in job.rules.held_errors for text in rule(process))
        for text in filter(None, texts):
            for kind, fields in recognise(text, job.rules.error_patterns):
                found[kind].append(ErrorMessage(job.main(process), text, fields))
    return found


def speakers(messages: list[ErrorMessage]) -> list[ThreadNode]:
    return list(dict.fromkeys(message.speaker for message in messages if message.speaker))


def has_raised(thread: ThreadNode) -> bool:
    return bool(thread.process.crash or thread.process.exception)
