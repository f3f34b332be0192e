"""Messages that say what went wrong by themselves, as data, and how far each is believed."""

from __future__ import annotations

from collections import defaultdict
from enum import IntEnum, auto
from typing import NamedTuple

from hangscope.analyzers.cause import Cause
from hangscope.analyzers.job import Job
from hangscope.analyzers.rules import Inquiry
from hangscope.analyzers.thread import ThreadNode
from hangscope.model.capture import LogEvent
from hangscope.model.diagnosis import CONFIDENCES, Confidence, Fault, Status

_LONGEST_QUOTE = 140


class Weight(IntEnum):
    OVER_SUSPECTS = auto()  # only a rank's own failure, or a proof, says more
    OVER_NAMELESS = auto()  # any cause that names a culprit says more
    FAILURE = auto()  # these stand only where no cause is found
    TIMEOUT = auto()
    ECHO = auto()  # of something else


class LogRule(NamedTuple):
    kind: str  # of the event
    weight: Weight
    code: str
    status: Status
    confidence: Confidence
    summary: str  # with the event's `{fields}`, as is the advice
    advice: str
    fault: Fault | None = None
    bad_hosts: str = ""  # the field that lists them

    def cause(self, event: LogEvent, job: Job) -> Cause:
        fields = defaultdict(lambda: "?", event.fields)
        if "peer" in fields:
            fields["peer"] = _with_its_host(fields["peer"], job)
        summary = self.summary.format_map(fields)
        return Cause(
            self.code,
            self.confidence,
            [],
            lambda *_: summary,
            evidence=[quote(event)],
            help=[self.advice.format_map(fields)],
            status=self.status,
            fault=self.fault,
            bad_hosts=event.fields.get(self.bad_hosts, "").replace(",", " ").split(),
        )


def _with_its_host(address: str, job: Job) -> str:
    owners = {host.name for host in job.capture.hosts if address in host.addresses}
    return f"{address} ({owners.pop()})" if len(owners) == 1 else address


def quote(event: LogEvent) -> str:
    text = event.text if len(event.text) <= _LONGEST_QUOTE else f"…{event.text[-_LONGEST_QUOTE:]}"
    return f"{event.place}: {text}"


def review_messages(inquiry: Inquiry) -> list[Cause] | None:
    job, graph, causes, _ = inquiry
    is_stalled = (
        job.is_post_mortem or causes or any(main.spins_in_wait for main in job.main_threads)
    )
    found = [
        (meaning, event)
        for meaning in (job.rules.log_rules if is_stalled else ())
        if _stands(meaning.weight, causes) and (event := _first_telling(meaning, job))
    ]
    if not found:
        return None
    meaning, event = min(
        found, key=lambda f: (f[0].weight, CONFIDENCES.index(f[0].confidence), f[1].line)
    )
    cause = meaning.cause(event, job)
    cause.roots = graph.meetings
    return [cause]


def _stands(weight: Weight, causes: list[Cause]) -> bool:
    if weight is Weight.OVER_SUSPECTS:
        return not any(cause.confidence == "confirmed" or _is_seen(cause) for cause in causes)
    return not any(cause.culprits or weight > Weight.OVER_NAMELESS for cause in causes)


def _is_seen(cause: Cause) -> bool:
    """Its culprit has ended by itself, or shows where it stood, and was not merely silent."""
    threads = (suspect for suspect in cause.culprits if isinstance(suspect, ThreadNode))
    return any(thread.process.crash or thread.frames for thread in threads)


def _first_telling(meaning: LogRule, job: Job) -> LogEvent | None:
    """A job that is being taken down after a timeout breaks its own connections."""
    events = job.events(meaning.kind)
    if meaning.weight is Weight.OVER_SUSPECTS and meaning.code == "network-fault":
        ends = {e.file: e.line for e in reversed(job.events("timeout", "cancelled", "closing"))}
        events = [event for event in events if event.line < ends.get(event.file, event.line + 1)]
    return events[0] if events else None
