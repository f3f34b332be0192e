"""Following a rank's process groups from one sample to the next."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from hangscope.memory.objects import Interpreter
from hangscope.model.capture import Frame, Group, Operation
from hangscope.plugins.torch.read import TorchWorld
from hangscope.plugins.torch.read_operations import LONG_HISTORY, OperationReader
from hangscope.plugins.torch.read_recorder import Recorder

_Series = dict[str, list[tuple[float, int]]]


class GroupWatch:
    def __init__(self) -> None:
        self._issued: _Series = defaultdict(list)
        self._activity: _Series = defaultdict(list)
        self._operations: dict[str, list[Operation]] = {}
        self._reader: OperationReader | None = None
        self._read_at = 0.0

    def sample(self, python: Interpreter, world: TorchWorld, at: float) -> None:
        """Read each group's count and operations. Raise Unreadable if the counts cannot be read."""
        counts = world.count_collectives(python.memory)
        groups = [
            replace(group, issued=[(at, counts[group.name])] if group.name in counts else [])
            for group in world.groups.values()
        ]
        self._reader = self._reader or OperationReader(python)
        self._operations, self._read_at = self._reader.read(groups), time.time()
        for name, operations in self._operations.items():
            counts.setdefault(name, max(op.number for op in operations))
            done = [op.place for op in operations if op.is_done]
            moments = operations[-1].place + max(done, default=0)
            self._activity[name].append((at, moments % 10**9))
        for name, count in counts.items():
            self._issued[name].append((at, count))

    def look_further_back(self, world: TorchWorld) -> dict[int, list[Frame]]:
        """Add earlier operations to those of the last sample. Return their stacks, by path."""
        if self._reader is None:
            return {}
        for name, read in self._reader.read(list(world.groups.values()), LONG_HISTORY).items():
            known = self._operations.get(name, [])
            earlier = [op for op in read if known and op.is_done and op.place < known[0].place]
            self._operations[name] = [*earlier, *known]
        return self._reader.stacks

    @property
    def recorders(self) -> list[Recorder]:
        return self._reader.found if self._reader else []

    def issuing_frames(self) -> Iterator[list[Frame]]:
        return (op.frames for operations in self._operations.values() for op in operations)

    def groups(self, world: TorchWorld, told: Mapping[str, list[Operation]]) -> list[Group]:
        """Return the groups, with the counts and operations that were sampled.

        `told` gives operations by group name, and is used if none could be read from memory.
        """
        read = self._operations
        backends = {group.backend for group in world.groups.values() if group.name in read}
        return [
            replace(
                group,
                issued=list(self._issued.get(group.name, ())),
                activity=list(self._activity.get(group.name, ())),
                operations=(read or told).get(group.name, []),
                description=self._reader.descriptions.get(group.name, "") if self._reader else "",
                hides_completion=group.is_queued and any(own.is_blocking for own in self.recorders),
                is_recorded=group.backend in backends,
                open_for=self._age(op for op in read.get(group.name, ()) if not op.is_done),
                quiet_for=self._age(reversed(read.get(group.name, ()))),
            )
            for group in world.groups.values()
        ]

    def _age(self, operations: Iterator[Operation]) -> float | None:
        """Return the seconds since the first of these was issued."""
        first = next(operations, None)
        return round(self._read_at - first.place / 1e9, 1) if first else None

    def trim(self, since: float) -> None:
        for series in (*self._issued.values(), *self._activity.values()):
            del series[: max(0, sum(at <= since for at, _ in series) - 1)]
