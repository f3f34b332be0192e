"""How far the members of a group have got, by their records of operations."""

from __future__ import annotations

from functools import cached_property

from hangscope.analyzers.job import Job
from hangscope.model.capture import Group, Operation

_COUNTERPARTS = {"send": "recv", "recv": "send"}


def unfinished(group: Group) -> list[Operation]:
    return [op for op in group.operations if not op.is_done]


def has_queued(group: Group | None, number: int | None) -> bool:
    """Whether a rank has issued that collective, and not finished it."""
    if group is None or number is None or (group.count or 0) < number:
        return False
    return any(not op.is_done and op.number <= number for op in group.collectives)


def tally_of(job: Job, group: Group) -> Tally:
    return job.remembered((Tally, group.key), lambda: Tally(job, group))


class Tally:
    """How far the members of one group have got, worked out once for all of them."""

    def __init__(self, job: Job, group: Group) -> None:
        self._job, self._group = job, group
        views = ((rank, job.group_of(rank, group)) for rank in group.ranks if rank in job.ranks)
        self._views = dict(views)

    @cached_property
    def _order(self) -> list[int]:
        return self._group.order or list(self._group.ranks)

    @cached_property
    def _counts(self) -> dict[int, int]:
        """The number of collectives issued by each member whose records cover this group."""
        counts = ((rank, view.count) for rank, view in self._views.items() if view)
        return {rank: count for rank, count in counts if count is not None}

    @cached_property
    def _done_somewhere(self) -> int:
        """The last collective that all have issued and some member has finished."""
        finished = [
            min((op.number - 1 for op in view.collectives if not op.is_done), default=count)
            for rank, count in self._counts.items()
            if (view := self._views[rank]) and view.backend != "gloo"  # it retires what fails
        ]
        return min(max(finished, default=0), min(self._counts.values(), default=0))

    @cached_property
    def _idle(self) -> set[int]:
        """Members that are known to have nothing under way."""
        members = ((rank, self._job.ranks[rank]) for rank in self._views)
        return {rank for rank, p in members if p.groups and not any(map(unfinished, p.groups))}

    @cached_property
    def _lowest_idle_count(self) -> int | None:
        return min((self._counts.get(rank, 0) for rank in self._idle), default=None)

    def peer_of(self, operation: Operation) -> int | None:
        peer = operation.peer
        return self._order[peer] if peer is not None and peer < len(self._order) else None

    def is_overtaken(self, operation: Operation) -> bool:
        """Whether all members have issued this collective, and one has finished it.

        A rank that still has it pending waits for no other: its GPU, or its record, has stopped.
        """
        return not operation.transfer and 0 < operation.number <= self._done_somewhere

    def lacks_idle(self, operation: Operation) -> bool:
        if operation.peer is not None:
            return self.peer_of(operation) in self._idle
        return self._lowest_idle_count is not None and self._lowest_idle_count < operation.number

    def is_matched(self, operation: Operation, rank: int | None) -> bool:
        peer = self.peer_of(operation)
        view = None if peer is None else self._views.get(peer)
        return view is not None and any(
            op.name == _COUNTERPARTS.get(operation.name) and self.peer_of(op) == rank
            for op in unfinished(view)
        )
