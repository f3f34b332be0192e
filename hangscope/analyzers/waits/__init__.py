"""The kinds of wait. Each says only what a thread waits for; the graph decides who is to blame."""

from __future__ import annotations

from collections.abc import Callable

from hangscope.analyzers.graph import Node, Wait, WaitGraph
from hangscope.analyzers.job import Actor, Job
from hangscope.analyzers.motion import Motion
from hangscope.analyzers.waits.batches import batch_wait
from hangscope.analyzers.waits.children import child_wait
from hangscope.analyzers.waits.meetings import meeting_waits
from hangscope.analyzers.waits.threads import thread_wait

# The first that recognises a thread's wait speaks for it.
KINDS: list[Callable[[Actor], Wait | None]] = [batch_wait, child_wait, thread_wait]


def build_graph(job: Job) -> WaitGraph:
    between_ranks = meeting_waits(job)

    def wait_of(node: Node) -> Wait | None:
        if node in between_ranks:
            return between_ranks[node]
        if not isinstance(node, Actor) or not node.is_alive:
            return None
        if node.motion not in (Motion.BLOCKED, Motion.POLLING):
            return None
        return next(filter(None, (kind(node) for kind in KINDS)), None)

    return WaitGraph(job.leads, wait_of)
