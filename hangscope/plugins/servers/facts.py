"""What is saved of the threads of an inference server."""

from __future__ import annotations

from hangscope.model.capture import Record
from hangscope.model.facts import FactKind


class Ring(Record):
    """One of vLLM's queues in shared memory, to which a thread's code refers."""

    name: str
    reader: int | None = None  # None for the writer
    is_awaited: bool = False
    lagging: list[int] = []  # the readers that have yet to read what the writer must overwrite


class Engine(Record):
    """The scheduler of an inference server."""

    waiting: int  # requests
    steps: int
    idle_since: float | None = None  # the time of the sample since which it has run no request


RINGS = FactKind("rings", list[Ring], has_ids=True)
ENGINE = FactKind("engine", Engine, is_lasting=True)
