"""One word for the part that each rank and thread plays in a diagnosis."""

from __future__ import annotations

from hangscope.analyzers import alignment, idling
from hangscope.analyzers.graph import WaitGraph
from hangscope.analyzers.job import Job
from hangscope.analyzers.motion import Motion
from hangscope.analyzers.thread import GONE, ThreadNode
from hangscope.model.diagnosis import Diagnosis
from hangscope.model.overview import State


class States:
    def __init__(self, job: Job, graph: WaitGraph, diagnosis: Diagnosis) -> None:
        self._graph = graph
        self.involved = set(graph.nodes)
        self._is_healthy = diagnosis.status == "healthy"
        culprits = [culprit for finding in diagnosis.findings for culprit in finding.culprits]
        self._culprits = {(c.rank, c.host or "", c.pid or 0, c.thread) for c in culprits}
        # The thread that speaks for each rank.
        self.main_threads = {main.rank: main for main in job.main_threads if main.rank is not None}
        # For each main thread: its state, and briefly what it does.
        self.parts = {
            a: (self.of(a), alignment.doing(a, graph, briefly=True)) for a in job.main_threads
        }
        self.ranks: dict[int, State] = dict.fromkeys(job.world, "unseen")
        self.ranks |= dict.fromkeys(job.exited, "ended")
        self.ranks |= {rank: self.parts[main][0] for rank, main in self.main_threads.items()}
        self.ranks |= {c.rank: "culprit" for c in culprits if c.rank is not None}

    def of(self, thread: ThreadNode) -> State:
        """Return a thread's own state.

        A rank whose worker or other thread is to blame is a culprit, but its main thread is
        waiting.
        """
        process, name = thread.process, thread.record.name if thread.frames else None
        is_named = (thread.rank, process.host, process.pid, name) in self._culprits
        if is_named and (thread.is_main or thread in self.involved):
            return "culprit"
        if thread in self._graph.waits and not self._is_healthy:
            return "waiting"
        if process.state in GONE or process.crash:
            return "ended"
        if thread.motion is Motion.UNKNOWN:
            return "unclear" if thread.frames or process.log or process.groups else "unseen"
        is_fine = self._is_healthy and thread in self.involved
        return "running" if is_fine or thread.motion.is_work else "waiting"

    def is_idle(self, thread: ThreadNode) -> bool:
        return thread not in self._graph and idling.is_idle(thread)
