"""Explaining each place where the waiting ends: a cycle, or a node that waits for nothing."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache

from hangscope.analyzers.cause import Cause
from hangscope.analyzers.graph import Cycle, WaitGraph
from hangscope.analyzers.job import Job
from hangscope.analyzers.log_rules import review_messages
from hangscope.analyzers.node import Node
from hangscope.analyzers.outlook import weigh
from hangscope.analyzers.overdue import explain_overdue
from hangscope.analyzers.rules import Depth, Inquiry, Rule, Stage, best_answer, by_level
from hangscope.analyzers.thread import ThreadNode
from hangscope.model.diagnosis import CONFIDENCES


def find_causes(job: Job, graph: WaitGraph) -> list[Cause]:
    causes = list(_foregone(job, graph))
    covered = {node for cause in causes for node in cause.covers}

    @cache
    def rules_for(kind: type, is_paused: bool) -> list[list[Rule[Cause]]]:
        """The samples of a thread that a tracer has just paused show nothing of its own."""
        rules = (rule for rule in job.rules.causes if issubclass(kind, rule.about))
        return by_level(rule for rule in rules if not is_paused or rule.level is Depth.ABSENCE)

    def explain(place: Node | Cycle) -> Cause | None:
        is_paused = isinstance(place, ThreadNode) and place.is_paused
        kind: type = type(place)
        return best_answer(rules_for(kind, is_paused), _doubt, place, graph)

    cycles = (Cycle(nodes, graph) for nodes in graph.cycles() if covered.isdisjoint(nodes))
    causes += filter(None, map(explain, cycles))
    ends = {end: explain(end) for end in graph.ends() if end not in covered}
    causes += filter(None, ends.values())
    return _review(Inquiry(job, graph, causes, [end for end in ends if ends[end] is None]))


def _doubt(cause: Cause) -> tuple[int, str]:
    return CONFIDENCES.index(cause.confidence), cause.code


def _foregone(job: Job, graph: WaitGraph) -> Iterator[Cause]:
    """Each node follows from one of these at most."""
    covered: set[Node] = set()
    for level in by_level(job.rules.foregone):
        for cause in sorted(
            (c for rule in level for c in rule.apply(job, graph) or ()), key=_doubt
        ):
            if covered.isdisjoint(node for node in cause.covers if node in graph.waits):
                covered.update(cause.covers)
                yield cause


def _review(inquiry: Inquiry) -> list[Cause]:
    own = Rule(Stage.LIVENESS, _by_liveness), Rule(Stage.MESSAGES, review_messages)
    for stage in by_level([*inquiry.job.rules.reviews, *own]):
        causes = best_answer([stage], lambda causes: list(map(_doubt, causes)), inquiry)
        if causes is not None:
            inquiry = inquiry._replace(causes=causes)
            if stage[0].level >= Stage.DEVICE_FAULT:
                break
    return inquiry.causes


def _by_liveness(inquiry: Inquiry) -> list[Cause]:
    job, graph, causes, _ = inquiry
    return weigh(causes, graph) or list(explain_overdue(job, graph))
