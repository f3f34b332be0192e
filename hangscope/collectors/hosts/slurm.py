"""The nodes of a Slurm job, through steps that overlap its own."""

from __future__ import annotations

import os
import re
import threading
from collections import defaultdict
from collections.abc import Sequence

from hangscope.collectors.hosts import wire
from hangscope.collectors.hosts.child import Child, end_all
from hangscope.collectors.hosts.messages import Scope
from hangscope.collectors.hosts.transport import (
    Ended,
    Line,
    Transport,
    ask,
    require,
)
from hangscope.errors import HangscopeError

# One dead node fails a whole step, or holds up its input. So a small job gets a step on each node,
# and a large one this many steps, of which one that does not start is split.
MOST_STEPS = 32
_JOB = re.compile(r"\d+([_+]\d+)?", re.ASCII)
_LABELLED = re.compile(rb" *(\d+): (.*)", re.DOTALL)
_STEP = [
    *("--overlap", "--ntasks-per-node=1", "--mem=0", "--gres=none", "--cpu-bind=none"),
    *("--mpi=none", "--kill-on-bad-exit=0", "--wait=0", "--label", "--job-name=hangscope"),
]
# Inside an allocation, srun takes the others for options.
_KEPT_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SLURM_CLUSTERS")
_LIST_JOBS = "`squeue --me` lists your jobs"


class Slurm(Transport):
    access_remedy = "only the job's owner or root can add a step; see also `sinfo -R`"

    def __init__(self, job: str, options: Sequence[str] = (), timeout: float | None = None) -> None:
        super().__init__(options, timeout)
        if not _JOB.fullmatch(job):
            raise HangscopeError(f"{job!r} is no Slurm job id, such as 4711 or 4711_3", _LIST_JOBS)
        for program in ("squeue", "scontrol", "srun"):
            require(program, "run this on a login node, or reach the nodes with --hosts")
        self._nodes = self._allocation(job)
        self.hosts = list(dict.fromkeys(node for nodes in self._nodes.values() for node in nodes))
        self.scope = Scope(slurm_jobs=list(self._nodes), is_exclusive=True)
        self.lock = threading.RLock()
        self.children: list[Child] = []
        self.is_closed = False

    def _allocation(self, job: str) -> dict[str, list[str]]:
        """Nodes by job id; a heterogeneous job has several."""
        query = ["squeue", "--noheader", f"--jobs={job}", "--states=all", "--format=%A %i %T %N"]
        rows = [line.split() for line in ask(query, self.timeout, _LIST_JOBS).splitlines()]
        running = [row for row in rows if row[2:3] == ["RUNNING"] and len(row) == 4]
        if not running:
            state = rows[0][2].lower() if rows and len(rows[0]) > 2 else "unknown"
            raise HangscopeError(f"Slurm job {job} is not running: it is {state}", _LIST_JOBS)
        if len(running) > 1 and "_" in running[0][1]:
            raise HangscopeError(
                f"Slurm job {job} is an array, of which {len(running)} tasks run",
                f"name one, as in `--slurm {running[0][1]}`",
            )
        nodes, seen = {}, set[str]()
        for number, _, _, names in running:
            listed = ask(["scontrol", "show", "hostnames", names], self.timeout, _LIST_JOBS).split()
            nodes[number] = [node for node in listed if node not in seen]
            seen.update(listed)
        return nodes

    def start(self, command: Sequence[str]) -> None:
        size = -(-len(self.hosts) // MOST_STEPS)
        for job, nodes in self._nodes.items():
            for first in range(0, len(nodes), size):
                _Step(self, job, nodes[first : first + size], command)

    def tell(self, lines: bytes) -> None:
        with self.lock:
            for child in self.children:
                child.tell(lines)

    def close(self) -> None:
        with self.lock:
            self.is_closed = True
        end_all(self.children)


class _Step:
    """One srun. What several nodes say is held back until all have spoken, or the step is split."""

    def __init__(self, slurm: Slurm, job: str, nodes: list[str], command: Sequence[str]) -> None:
        self._slurm, self._job, self._nodes, self._command = slurm, job, nodes, command
        self._held: dict[str, list[bytes]] | None = defaultdict(list) if len(nodes) > 1 else None
        self._started: set[str] = set()
        self._is_split = False
        environment = {
            name: value
            for name, value in os.environ.items()
            if name in _KEPT_VARIABLES or not name.startswith(("SLURM_", "SRUN_"))
        }
        # Tasks are numbered in the allocation's order of nodes, which `nodes` keep.
        place = [f"--jobid={job}", f"--nodelist={','.join(nodes)}"]
        place += [f"--nodes={len(nodes)}", f"--ntasks={len(nodes)}"]
        with slurm.lock:
            words = ["srun", *place, *_STEP, *slurm.options, *command]
            self._child = Child(words, self._hear, self._end, environment)
            slurm.children.append(self._child)
        if self._held is not None:
            timer = threading.Timer(slurm.timeout / 3, self._split)
            timer.daemon = True
            timer.start()

    def _hear(self, line: bytes) -> None:
        nodes = self._nodes
        if (labelled := _LABELLED.fullmatch(line)) and int(labelled[1]) < len(nodes):
            nodes, line = [nodes[int(labelled[1])]], labelled[2]
        elif len(nodes) > 1:
            return  # srun's own, which may be about any of them
        with self._slurm.lock:
            if self._held is None:
                self._slurm.events.put(Line(nodes[0], line))
                return
            self._held[nodes[0]].append(line)
            self._started.update(nodes if wire.is_ours(line) else ())
            if len(self._started) == len(self._nodes) and not self._is_split:
                held, self._held = self._held, None
                for node, lines in held.items():
                    for text in lines:
                        self._slurm.events.put(Line(node, text))

    def _end(self, code: int) -> None:
        self._split()
        for node in () if self._is_split else self._nodes:
            self._slurm.events.put(Ended(node, code))

    def _split(self) -> None:
        with self._slurm.lock:
            if self._held is None or self._is_split or self._slurm.is_closed:
                return
            self._is_split = True
            self._child.stop()
            for node in self._nodes:
                _Step(self._slurm, self._job, [node], self._command)
