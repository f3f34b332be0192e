"""What a rule says about a place where the waiting ends."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

from hangscope.analyzers.node import Node
from hangscope.analyzers.wording import Subject, Suspect
from hangscope.model.diagnosis import Confidence, Fault, Location, Status

LET_IT_FINISH = "let it finish; if it may outlast the group's timeout, raise that"


@dataclass
class Cause:
    code: str
    confidence: Confidence
    culprits: Sequence[Suspect]
    # Worded late, from the culprits and those who wait, because like causes are merged first.
    summary: Callable[[Subject, Subject], str]
    help: list[str]
    evidence: list[str] = field(default_factory=list)
    status: Status = "hang"
    is_deadlock: bool = False  # time will not help, even if a lock's owner had to be inferred
    location: Location | None = None  # of the one culprit, where its latest line says less
    shown: Suspect | None = None  # the culprit whose line says the most, where a rule can tell
    roots: Sequence[Node] = ()  # where the chain ends, if not at the culprits
    fault: Fault | None = None  # where the evidence says more than its code
    bad_hosts: Sequence[str] = ()
    covers: Collection[Node] = ()  # whose waits follow from it, and need no other explanation
