"""Working out which operations are done, where the Flight Recorder does not say."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable

from msgspec.structs import replace

from hangscope.model.capture import Capture, Group, Process
from hangscope.plugins.collectives.sequences import signature


def with_completions(capture: Capture) -> Capture | None:
    """Return the capture with each such collective done that all members have issued alike.

    A transfer is taken to be done unless it is the last thing that its rank has issued.
    """
    views: dict[Hashable, list[Group]] = defaultdict(list)
    for group in (g for p in capture.processes for g in p.groups if g.hides_completion):
        views[group.key].append(group)
    if not views:
        return None
    first_open = {key: _first_unmatched(own) for key, own in views.items()}

    def settled(process: Process) -> Process:
        last = max((op.place for group in process.groups for op in group.operations), default=0)
        groups = [
            replace(
                group,
                operations=[
                    replace(
                        op,
                        is_done=op.place < last
                        if op.transfer
                        else op.number < first_open[group.key],
                    )
                    for op in group.operations
                ],
            )
            if group.hides_completion
            else group
            for group in process.groups
        ]
        return replace(process, groups=groups)

    return replace(capture, processes=list(map(settled, capture.processes)))


def _first_unmatched(views: list[Group]) -> int:
    """Return the first collective on which the members disagree, or which one has yet to issue."""
    made: dict[int, set[Hashable]] = defaultdict(set)
    for operation in (op for view in views for op in view.collectives):
        made[operation.number].add(signature(operation))
    differing = (number for number, own in made.items() if len(own) > 1)
    return min([min(view.count or 0 for view in views) + 1, *differing])
