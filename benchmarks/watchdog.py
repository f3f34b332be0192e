"""Measure what `hangscope run` costs a DDP job in CPU time and memory, and `import hangscope`."""

from __future__ import annotations

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

RANKS = 2
JOB = """
import os, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
layers = [torch.nn.Linear(256, 256) for _ in range(4)]
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
with open(f"steps-{dist.get_rank()}", "wb", buffering=0) as steps:
    while True:
        model(torch.randn(64, 256)).sum().backward()
        steps.write(b".")
"""
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={RANKS}"]
RENDEZVOUS = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
WARM_UP = 15


def thread_seconds(pid: int, tid: int) -> float:
    return int(Path(f"/proc/{pid}/task/{tid}/schedstat").read_text().split()[0]) / 1e9


def watchdog_seconds(supervisor: psutil.Process, job: list[psutil.Process]) -> float:
    """The supervisor with its helpers, and each agent's thread: the first that a process starts."""
    agents = sum(thread_seconds(p.pid, sorted(t.id for t in p.threads())[1]) for p in job)
    own = sum(thread_seconds(supervisor.pid, thread.id) for thread in supervisor.threads())
    return agents + own + sum(supervisor.cpu_times()[2:4])


def measure(is_watched: bool, seconds: float) -> dict[str, float]:
    prefix = [sys.executable, "-m", "hangscope", "run", "--"] if is_watched else []
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "job.py").write_text(JOB)
        command = [*prefix, *TORCHRUN, *RENDEZVOUS, "job.py"]
        top = psutil.Popen(command, cwd=folder, stderr=subprocess.DEVNULL)
        try:
            time.sleep(WARM_UP)
            job = [p for p in top.children(recursive=True) if "job.py" in p.cmdline()]

            def totals() -> list[float]:
                memory = statistics.mean(p.memory_info().rss for p in job[-RANKS:])
                cpu = watchdog_seconds(top, job) if is_watched else 0.0
                return [Path(folder, "steps-0").stat().st_size, cpu, memory, top.memory_info().rss]

            before = totals()
            time.sleep(seconds)
            steps, cpu, rank_growth, growth = (b - a for a, b in zip(before, totals(), strict=True))
        finally:
            for process in [*top.children(recursive=True), top]:
                process.kill()
            top.wait()
    return {
        "step (ms)": 1000 * seconds / steps,
        "growth of a rank (MB)": rank_growth / 1e6,
        **(
            {
                "watchdog CPU per rank (% of a core)": 100 * cpu / seconds / RANKS,
                "growth of the supervisor (MB)": growth / 1e6,
            }
            if is_watched
            else {}
        ),
    }


def resident_megabytes(prefix: list[str]) -> float:
    """Of a process that has imported torch; a training rank's own varies by more than the agent."""
    program = "import torch.distributed, psutil; print(psutil.Process().memory_info().rss / 1e6)"
    return float(subprocess.check_output([*prefix, sys.executable, "-c", program]))


def import_milliseconds() -> float:
    program = (
        "import time; t = time.perf_counter(); import hangscope; print(time.perf_counter() - t)"
    )
    return 1000 * float(subprocess.check_output([sys.executable, "-c", program]))


def show(name: str, values: list[float]) -> None:
    print(f"{name}: {statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=40)
    options = parser.parse_args()
    rounds = range(options.rounds)
    print(f"{RANKS} ranks; median and range of {options.rounds} rounds of {options.seconds:g} s")
    pairs = [[measure(watched, options.seconds) for watched in (False, True)] for _ in rounds]
    for label, results in zip(("alone", "under run"), zip(*pairs, strict=True), strict=True):
        for name in results[0]:
            show(f"{label}, {name}", [result[name] for result in results])
    run = [sys.executable, "-m", "hangscope", "run", "--"]
    show("agent's memory (MB)", [resident_megabytes(run) - resident_megabytes([]) for _ in rounds])
    show("import hangscope (ms)", [import_milliseconds() for _ in range(9)])


if __name__ == "__main__":
    main()
