"""Messages that say what went wrong by themselves, as data, and how far each is believed."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import NamedTuple

from hangscope.analyzers.graph import WaitGraph
from hangscope.analyzers.job import Job
from hangscope.analyzers.label import Label
from hangscope.analyzers.liveness import Basis, State
from hangscope.analyzers.node import Node
from hangscope.analyzers.obstacle import Obstacle, Weight
from hangscope.model.capture import LogEvent
from hangscope.model.diagnosis import Fault

_LONGEST_QUOTE = 140


class LogRule(NamedTuple):
    """What one kind of message means."""

    kind: str  # of the event
    weight: Weight
    code: str
    state: State  # STUCK if the message tells of a wait, and FAILED if of an error
    basis: Basis
    summary: str  # with the event's `{fields}`, as is the advice
    advice: str
    fault: Fault | None = None
    bad_hosts: str = ""  # the field that lists them

    def obstacle(self, event: LogEvent, job: Job, holds_up: Collection[Node]) -> Obstacle:
        fields = defaultdict(lambda: "?", event.fields)
        if "peer" in fields:
            fields["peer"] = _with_its_host(fields["peer"], job)
        label = Label(
            self.code,
            self.summary.format_map(fields),
            evidence=[quote(event)],
            help=[self.advice.format_map(fields)],
            fault=self.fault,
            bad_hosts=event.fields.get(self.bad_hosts, "").replace(",", " ").split(),
        )
        return Obstacle(self.state, self.basis, label, holds_up=holds_up, weight=self.weight)


def _with_its_host(address: str, job: Job) -> str:
    owners = {host.name for host in job.capture.hosts if address in host.addresses}
    return f"{address} ({owners.pop()})" if len(owners) == 1 else address


def quote(event: LogEvent) -> str:
    text = event.text if len(event.text) <= _LONGEST_QUOTE else f"…{event.text[-_LONGEST_QUOTE:]}"
    return f"{event.place}: {text}"


def logged_errors(job: Job, graph: WaitGraph) -> Iterator[Obstacle]:
    """Yield the most telling message. A job that is seen to run has got over what it logged."""
    is_stalled = graph.meetings or any(main.spins_in_wait for main in job.main_threads)
    rules = job.rules.log_rules if job.log and (job.is_post_mortem or is_stalled) else ()
    if found := [(rule, event) for rule in rules if (event := _first_telling(rule, job))]:
        rule, event = min(found, key=lambda f: (f[0].weight, f[0].basis, f[1].line, f[0].kind))
        yield rule.obstacle(event, job, ())


def _first_telling(rule: LogRule, job: Job) -> LogEvent | None:
    """Return the first event that a rule matches, skipping network faults after a shutdown began.

    A job that is being taken down after a timeout breaks its own connections.
    """
    events = job.events(rule.kind)
    if rule.weight is Weight.TOLD and rule.code == "network-fault":
        ends = {e.file: e.line for e in reversed(job.events("timeout", "cancelled", "closing"))}
        events = [event for event in events if event.line < ends.get(event.file, event.line + 1)]
    return events[0] if events else None
