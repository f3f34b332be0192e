"""Explaining each place where the waiting ends: a cycle, or a node that waits for nothing."""

from __future__ import annotations

from collections.abc import Iterator

from hangscope.analyzers.causes.absent import explain_absence
from hangscope.analyzers.causes.cause import Cause
from hangscope.analyzers.causes.cycle import explain_cycle
from hangscope.analyzers.causes.halted import explain_exit, explain_stop
from hangscope.analyzers.causes.stalled import explain_full_meeting
from hangscope.analyzers.graph import Meeting, WaitGraph

__all__ = ["Cause", "find_causes"]

# The first that explains a thread or a missing rank speaks for it.
RULES = [explain_stop, explain_exit, explain_absence]


def find_causes(graph: WaitGraph) -> Iterator[Cause]:
    for cycle in graph.cycles():
        if cause := explain_cycle(cycle, graph):
            yield cause
    for end in graph.ends():
        if isinstance(end, Meeting):
            cause = explain_full_meeting(end, graph)
        else:
            cause = next(filter(None, (rule(end, graph) for rule in RULES)), None)
        if cause:
            yield cause
