"""Building the wait graph. A rule says only what a thread waits for, never who is to blame."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from hangscope.analyzers.graph import WaitGraph
from hangscope.analyzers.job import Job
from hangscope.analyzers.log_rules import logged_errors
from hangscope.analyzers.motion import Motion
from hangscope.analyzers.node import Node, Wait
from hangscope.analyzers.rules import best_answer, by_level
from hangscope.analyzers.thread import ThreadNode


def build_graph(job: Job) -> WaitGraph:
    """Build the graph of all that the job's main threads and its pending work wait for."""
    joint = {node: wait for rule in job.rules.joint_waits for node, wait in rule(job).items()}
    levels = by_level(job.rules.waits)

    def wait_of(node: Node) -> Wait | None:
        if node in joint:
            return joint[node]
        if not isinstance(node, ThreadNode) or not node.is_alive:
            return None
        if node.motion not in (Motion.BLOCKED, Motion.POLLING) or node.process.crash:
            return None
        return best_answer(levels, lambda wait: (wait.basis, wait.reason), node)

    graph = WaitGraph([*job.main_threads, *job.pending_work, *_deadlocked(job, wait_of)], wait_of)
    # All are found before any is added, so that no plug-in sees what another has found.
    rules = (logged_errors, *job.rules.obstacles)
    graph.add_obstacles([found for rule in rules for found in rule(job, graph)])
    return graph


def _deadlocked(job: Job, wait_of: Callable[[Node], Wait | None]) -> Iterator[Node]:
    """Yield the nodes of certain deadlocks, which matter even if no main thread waits for them."""
    waiting = (*job.threads_with("lock"), *job.threads_with("facts"))
    graph = WaitGraph((thread for thread in waiting if not thread.process.is_guest), wait_of)
    for cycle in graph.cycles:
        yield from cycle.nodes if all(graph.waits[node].is_exact for node in cycle.nodes) else ()
