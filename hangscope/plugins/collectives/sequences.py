"""Comparing the recorded collectives of a group's members, number by number."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable

from hangscope.analyzers.calls import EQUAL_INPUTS
from hangscope.analyzers.job import Job
from hangscope.model.capture import Group, Operation


class Sequences:
    def __init__(self, job: Job, group: Group) -> None:
        self.job, self.group = job, group
        self._by_number: dict[int, dict[int, Operation]] = defaultdict(dict)
        for rank in group.ranks - job.unseen:
            own = job.group_of(rank, group)
            for operation in own.collectives if own else ():
                if operation.name:
                    self._by_number[operation.number].setdefault(rank, operation)

    def at(self, number: int) -> dict[int, Operation]:
        """Return each rank's collective of this number."""
        return self._by_number.get(number, {})

    def alike(self, number: int, *, by_path: bool = False) -> list[list[int]]:
        """Group the ranks whose collectives of this number match, and with `by_path` their lines
        too.
        """
        made = self.at(number)
        if any(op.dtypes == [""] for op in made.values()):  # a log gives sizes alone
            made = {rank: _as_in_a_log(op) for rank, op in made.items()}
        sides: dict[Hashable, list[int]] = defaultdict(list)
        for rank, operation in made.items():
            sides[signature(operation), by_path and operation.path].append(rank)
        return list(sides.values())

    def makes(self, rank: int, operation: Operation) -> bool:
        """Whether a rank issues such an operation from those lines, at any number."""
        own = (made[rank] for made in self._by_number.values() if rank in made)
        return any(_step(other) == _step(operation) for other in own)

    def where_steps_part(self, number: int) -> int | None:
        """Return the earlier number at which some ranks' lines fell out of step, if there is one.

        Collectives of one size pair up whatever they were meant for, so that can be long before a
        hang.
        """
        if not (self.group.is_queued and self.group.is_recorded):
            return None
        everyone = max(map(len, self._by_number.values()), default=0)
        first = number if len(self.at(number)) == everyone else number - 1
        while len(self.at(first - 1)) == everyone > 0 and self._paths(first - 1) > 1:
            first -= 1
        sides = self.alike(first, by_path=True)
        if first == number or len(sides) != 2 or len(self.at(first - 1)) < everyone:
            return None
        (one, *_), (other, *_) = sides
        is_shifted = self.makes(one, self.at(first)[other]) or self.makes(
            other, self.at(first)[one]
        )
        return first if is_shifted else None

    def _paths(self, number: int) -> int:
        return len({operation.path for operation in self.at(number).values()})

    def odd_one_of_two(self, sides: list[list[int]], number: int) -> int | None:
        """Of two equal sides, return the index of the only one whose last two steps are a
        new pair.
        """
        if len(sides) != 2 or len(sides[0]) != len(sides[1]) or not self.group.is_queued:
            return None
        breaks = [not self._is_habit(ranks[0], number) for ranks in sides]
        return breaks.index(True) if sum(breaks) == 1 else None

    def _is_habit(self, rank: int, number: int) -> bool:
        def pair(last: int) -> tuple[Hashable, ...]:
            made = (self.at(n).get(rank) for n in (last - 1, last))
            return tuple(_step(op) for op in made if op and op.path)

        earlier = (pair(n) for n in self._by_number if n < number)
        return len(pair(number)) == 2 and pair(number) in earlier


def _step(operation: Operation) -> Hashable:
    """Return a key for a step of the program. Without Python frames, as in DDP, sizes serve."""
    return operation.path, operation.name if operation.frames else signature(operation)


def _as_in_a_log(operation: Operation) -> Operation:
    name = "all_reduce" if operation.name == "barrier" else operation.name
    return Operation(operation.number, name, [[sum(map(math.prod, operation.sizes))]], [""])


def signature(operation: Operation) -> Hashable:
    """What must be the same on all ranks."""
    if operation.name not in EQUAL_INPUTS:
        return operation.name
    # Backends see a flat buffer, so [2, 3] and [6] are one size. Gathered parts may be uneven.
    elements = operation.results or sum(map(math.prod, operation.sizes))
    return operation.name, elements, frozenset(operation.dtypes)


def inputs(operation: Operation) -> str:
    """Format an operation's inputs, such as `Float[2, 3]`."""
    shown = [
        f"{dtype}{size}" for dtype, size in zip(operation.dtypes, operation.sizes, strict=False)
    ]
    return ", ".join(shown[:2]) + ", …" * (len(shown) > 2)
