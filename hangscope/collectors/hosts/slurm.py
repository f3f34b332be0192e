"""The nodes of a Slurm job, through steps that overlap its own."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import threading
from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence
from pathlib import Path

from hangscope.collectors.hosts.child import Child, end_all
from hangscope.collectors.hosts.host_lists import expand
from hangscope.collectors.hosts.messages import Scope
from hangscope.collectors.hosts.transport import (
    Ended,
    Line,
    Transport,
    ask,
    require,
)
from hangscope.errors import HangscopeError
from hangscope.model.ranks import RankSet
from hangscope.shell import advised

# One dead node fails a whole step, or holds up its input. So a small job gets a step on each node,
# and a large one this many steps, of which one that does not start is split.
MOST_STEPS = 32
_JOB = re.compile(r"\d+([_+]\d+)?", re.ASCII)
_LABELLED = re.compile(rb" *(\d+): (.*)", re.DOTALL)
_SAY_NAME = ["sh", "-c", 'echo "@node $SLURMD_NODENAME"; exec "$@"', "hangscope-collector"]
_NAME = re.compile(rb"@node (\S+)")
_GPUS = re.compile(r"^ +Nodes=(\S+) .*GRES=(\S*gpu\S*)", re.MULTILINE)
_STEP = [
    *("--overlap", "--ntasks-per-node=1", "--mem=0", "--cpu-bind=none"),
    *("--mpi=none", "--kill-on-bad-exit=0", "--wait=0", "--label", "--job-name=hangscope"),
]
# Other Slurm variables are dropped: inside an allocation, srun would take them for options.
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
        self.steps: dict[str, Child] = {}  # by node
        self.is_closed = False

    def _allocation(self, job: str) -> dict[str, list[str]]:
        """Return the running job's nodes by job id. A heterogeneous job has several ids."""
        query = ["squeue", "--noheader", f"--jobs={job}", "--states=all", "--format=%A %i %T %N"]
        rows = [line.split() for line in ask(query, self.timeout, _LIST_JOBS).splitlines()]
        running = [row for row in rows if row[2:3] == ["RUNNING"] and len(row) == 4]
        if not running:
            state = rows[0][2].lower() if rows and len(rows[0]) > 2 else "unknown"
            raise HangscopeError(f"Slurm job {job} is not running: it is {state}", _LIST_JOBS)
        if len(running) > 1 and "_" in running[0][1]:
            raise HangscopeError(
                f"Slurm job {job} is an array, of which {len(running)} tasks run",
                f"name one, as in {advised('--slurm', running[0][1])}",
            )
        nodes, seen = {}, set[str]()
        for number, _, _, names in running:
            listed = ask(["scontrol", "show", "hostnames", names], self.timeout, _LIST_JOBS).split()
            nodes[number] = [node for node in listed if node not in seen]
            seen.update(listed)
        return nodes

    def _gpus(self, job: str) -> dict[str, int]:
        """Return how many GPUs the job has on each node. Before 22.05 steps cannot share any.

        Slurm may deny a step the devices that it did not ask for. A step must name this number, or
        it inherits requests that fit only the job's own shape.
        """
        counts: dict[str, int] = {}
        with contextlib.suppress(HangscopeError, ValueError):
            listed = ask(["scontrol", "--details", "show", "job", job], self.timeout, "")
            found = _GPUS.findall(listed)
            version = found and re.search(r"(\d+)\.", ask(["srun", "--version"], self.timeout, ""))
            for names, resources in found if version and int(version[1]) >= 22 else ():
                indices = re.findall(r"\bgpu\b[^(,]*\(IDX:([\d,-]+)\)", resources)
                counts |= dict.fromkeys(expand([names]), len(RankSet.parse(",".join(indices))))
        return counts

    def start(self, command: Sequence[str]) -> None:
        size = -(-len(self.hosts) // MOST_STEPS)
        for job, nodes in self._nodes.items():
            counts, alike = self._gpus(job), defaultdict(list)
            for node in nodes:
                alike[counts.get(node, 0)].append(node)
            for gpus, same in alike.items():
                for first in range(0, len(same), size):
                    _Step(self, job, same[first : first + size], gpus, command)

    def audience(self, host: str) -> Hashable:
        return self.steps[host]

    def tell(self, lines: bytes, hosts: Collection[str] | None = None) -> None:
        with self.lock:
            for step in {self.steps[host] for host in hosts or self.steps}:
                step.tell(lines)

    def can_copy(self, hosts: Collection[str]) -> bool:
        """Return whether sbcast is installed, and `hosts` are all of the job's several nodes.

        sbcast writes on all nodes of a job, so each must have a receiver to clean up.
        """
        return len(hosts) == len(self.hosts) > 1 and shutil.which("sbcast") is not None

    def copy(self, file: Path, folder: str, hosts: Collection[str]) -> bool:
        for job in self._nodes:
            words = ["sbcast", f"--jobid={job}", "--force", str(file), f"{folder}/{file.name}"]
            with self.lock:
                if self.is_closed:
                    return False
                self.children.append(child := Child(words, _ignore, _ignore, _environment()))
            if not child.succeeds_within(3 * self.timeout):
                return False
        return True

    def close(self) -> None:
        with self.lock:
            self.is_closed = True
        end_all(self.children)


def _ignore(_: object) -> None:
    pass


def _environment() -> dict[str, str]:
    return {
        name: value
        for name, value in os.environ.items()
        if name in _KEPT_VARIABLES or not name.startswith(("SLURM_", "SRUN_", "SBCAST_"))
    }


class _Step:
    """One srun. What its nodes say is held back until all have named themselves.

    Slurm lists nodes in one order, and numbers their tasks in another.
    """

    def __init__(
        self, slurm: Slurm, job: str, nodes: list[str], gpus: int, command: Sequence[str]
    ) -> None:
        self._slurm, self._job, self._nodes = slurm, job, nodes
        self._gpus, self._command = gpus, command
        self._is_last_resort = len(nodes) == 1 and not gpus
        self._held: list[tuple[bytes, bytes]] | None = None if self._is_last_resort else []
        self._names: dict[bytes, str] = {}  # by task
        self._is_replaced = False
        place = [f"--jobid={job}", f"--nodelist={','.join(nodes)}", f"--nodes={len(nodes)}"]
        place += [f"--ntasks={len(nodes)}", f"--gres={f'gpu:{gpus}' if gpus else 'none'}"]
        with slurm.lock:
            words = ["srun", *place, *_STEP, *slurm.options, *_SAY_NAME, *command]
            slurm.children.append(child := Child(words, self._hear, self._end, _environment()))
            slurm.steps |= dict.fromkeys(nodes, child)
            self._child = child
        if not self._is_last_resort:
            timer = threading.Timer(slurm.timeout / 3, self._replace)
            timer.daemon = True
            timer.start()

    def _hear(self, line: bytes) -> None:
        task, text = found.groups() if (found := _LABELLED.fullmatch(line)) else (b"", line)
        with self._slurm.lock:
            if named := _NAME.search(text):
                self._names[task] = named[1].decode(errors="replace")
            elif self._held is None:
                self._pass_on(task, text)
            else:
                self._held.append((task, text))
            if self._held is not None and len(self._names) == len(self._nodes):
                held, self._held = self._held * (not self._is_replaced), None
                for pair in held:
                    self._pass_on(*pair)

    def _pass_on(self, task: bytes, text: bytes) -> None:
        """Report a line as its node's. In a step of several nodes, srun's own lines are dropped."""
        node = self._nodes[0] if len(self._nodes) == 1 else self._names.get(task, "")
        if node in self._nodes and not self._is_replaced:
            self._slurm.events.put(Line(node, text))

    def _end(self, code: int) -> None:
        self._replace()
        for node in () if self._is_replaced else self._nodes:
            self._slurm.events.put(Ended(node, code))

    def _replace(self) -> None:
        """If this step has not started, replace it with one per node, and those without GPUs."""
        with self._slurm.lock:
            if self._held is None or self._is_replaced or self._slurm.is_closed:
                return
            self._is_replaced = True
            self._child.stop()
            for node in self._nodes:
                gpus = self._gpus * (len(self._nodes) > 1)
                _Step(self._slurm, self._job, [node], gpus, self._command)
