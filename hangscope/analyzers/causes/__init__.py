"""Explaining each place where the waiting ends: a cycle, or a node that waits for nothing."""

from __future__ import annotations

from collections.abc import Iterable

from hangscope.analyzers.causes.absent import explain_absence
from hangscope.analyzers.causes.cause import Cause
from hangscope.analyzers.causes.crashed import explain_crash
from hangscope.analyzers.causes.cycle import explain_cycle
from hangscope.analyzers.causes.halted import explain_exit, explain_stop
from hangscope.analyzers.causes.overdue import explain_overdue
from hangscope.analyzers.causes.recorded import recorded_mismatches
from hangscope.analyzers.causes.stalled import explain_full_meeting
from hangscope.analyzers.graph import Meeting, Node, WaitGraph
from hangscope.analyzers.job import Job

__all__ = ["Cause", "find_causes"]

# The first that explains a thread or a missing rank speaks for it.
RULES = [explain_crash, explain_stop, explain_exit, explain_absence]


def find_causes(job: Job, graph: WaitGraph) -> list[Cause]:
    recorded = dict(recorded_mismatches(graph))

    def follows_from_record(nodes: Iterable[Node]) -> bool:
        return any(isinstance(node, Meeting) and node.call.group.key in recorded for node in nodes)

    causes: list[Cause | None] = [*recorded.values()]
    causes += [explain_cycle(c, graph) for c in graph.cycles() if not follows_from_record(c)]
    for end in graph.ends():
        if follows_from_record([end, *graph.waiters.get(end, ())]):
            continue
        if isinstance(end, Meeting):
            causes.append(explain_full_meeting(end, graph))
        else:
            causes.append(next(filter(None, (rule(end, graph) for rule in RULES)), None))
    return list(filter(None, causes)) or list(explain_overdue(job, graph))
