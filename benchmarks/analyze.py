"""Time `hangscope analyze` on dumps, a large bundle and a large log, each beside a peer."""

from __future__ import annotations

import argparse
import contextlib
import itertools
import json
import os
import pickle
import statistics
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import psutil
from large_job import large_job, varied_job

from hangscope.collectors.files.logs import scan
from hangscope.model import bundle

ANALYZE = [sys.executable, "-m", "hangscope", "analyze"]
LOAD = """
import gc, pathlib, sys
from hangscope.model import bundle
gc.disable()
bundle.load(pathlib.Path(sys.argv[1]))
"""
ENTRIES, NODE = 2000, 8


class Run(NamedTuple):
    seconds: float
    megabytes: float
    output: str

    def __str__(self) -> str:
        return f"{self.seconds:.2f} s, {self.megabytes:.0f} MB"


def measure(command: Sequence[object]) -> Run:
    """Memory is the peak of the sum over the command's processes, looked at 20 times a second."""
    with tempfile.TemporaryFile("w+") as output:
        began, peak = time.perf_counter(), 0
        process = psutil.Popen(list(map(str, command)), stdout=output, stderr=output)
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                family = [process, *process.children()]
                peak = max(peak, sum(member.memory_info().rss for member in family))
            with contextlib.suppress(psutil.TimeoutExpired):
                process.wait(0.05)
        seconds = time.perf_counter() - began
        output.seek(0)
        return Run(seconds, peak / 1e6, output.read())


def middle(runs: Sequence[Run]) -> Run:
    seconds = statistics.median(run.seconds for run in runs)
    return Run(seconds, max(run.megabytes for run in runs), runs[0].output)


def analyze(path: Path, culprit: int) -> Run:
    run = measure([*ANALYZE, path, "--json"])
    named = [
        c["rank"] for finding in json.loads(run.output)["findings"] for c in finding["culprits"]
    ]
    if named != [culprit]:
        sys.exit(f"analyze named {named} and not {culprit}, so its time means nothing")
    return run


def write_dumps(folder: Path, size: int, culprit: int) -> None:
    """Each step has three collectives within a node and one across; the culprit skips the last."""
    folder.mkdir()
    for rank in range(size):
        first, seat = rank - rank % NODE, rank % NODE
        groups = [
            ("0", "default_pg", range(size)),
            (str(1 + rank // NODE), "tensor", range(first, first + NODE)),
            (str(1 + size // NODE + seat), "data", range(seat, size, NODE)),
        ]
        is_near = rank // NODE == culprit // NODE
        count = ENTRIES - (4 if rank == culprit else 3 if is_near else 0)
        entries = [
            entry(place, groups, place == count - 1 and rank != culprit) for place in range(count)
        ]
        configs = {n: {"name": n, "desc": d, "ranks": str(list(ranks))} for n, d, ranks in groups}
        document = {"version": "2.9", "pg_config": configs, "pg_status": {}, "entries": entries}
        (folder / f"trace_{rank}").write_bytes(pickle.dumps(document, 2))


STACK = [{"name": f"f{depth}", "filename": f"job/m{depth}.py", "line": depth} for depth in range(6)]


def entry(place: int, groups: list[tuple[str, str, range]], is_pending: bool) -> dict[str, Any]:
    step, part = divmod(place, 4)
    group, number = (2, step + 1) if part == 3 else (1, 3 * step + part + 1)
    created = 1_800_000_000_000_000_000 + place * 1_000_000
    return {
        **{"record_id": place, "pg_id": group, "process_group": groups[group][:2]},
        **{"collective_seq_id": number, "p2p_seq_id": 0, "op_id": number, "is_p2p": False},
        **{"profiling_name": "nccl:all_reduce", "thread_id": "1", "thread_name": "python"},
        **{"input_sizes": [[4096]], "input_dtypes": ["Float"], "frames": list(STACK)},
        **{"output_sizes": [[4096]], "output_dtypes": ["Float"], "timeout_ms": 600_000},
        **{"state": "scheduled" if is_pending else "completed", "retired": not is_pending},
        **{"time_created_ns": created, "time_discovered_started_ns": None},
        "time_discovered_completed_ns": None if is_pending else created + 1000,
    }


def dumps(folder: Path, rounds: int) -> None:
    write_dumps(small := folder / "small", 512, 300)
    ours = middle([analyze(small, 300) for _ in range(rounds)])
    theirs = measure([Path(sys.executable).with_name("torchfrtrace"), small, "-p", "trace_"])
    ratio = theirs.seconds / ours.seconds
    print(f"512 dumps: analyze {ours}; torchfrtrace {theirs}; {ratio:.0f} times as fast")
    if "Traceback" in theirs.output:
        print(f"torchfrtrace failed: {theirs.output.splitlines()[-1]}")


def scaling(folder: Path, rounds: int) -> None:
    write_dumps(few := folder / "few", 512, 300)
    write_dumps(many := folder / "many", 5120, 3000)
    pairs = [(analyze(few, 300), analyze(many, 3000)) for _ in range(rounds)]
    small, large = map(middle, zip(*pairs, strict=True))
    print(f"5,120 dumps: {large}; 512: {small}; ratio {large.seconds / small.seconds:.1f}")


def stacks(folder: Path, rounds: int) -> None:
    for build in (large_job, varied_job):
        saved = bundle.save(build(16384), folder)
        megabytes = sum(path.stat().st_size for path in saved.iterdir()) / 1e6
        load = [sys.executable, "-c", LOAD, saved]
        pairs = [(analyze(saved, 16384 * 4 // 7), measure(load)) for _ in range(rounds)]
        ours, loading = map(middle, zip(*pairs, strict=True))
        lines = len(measure([*ANALYZE, saved]).output.splitlines())
        print(f"16,384 ranks, {build.__name__}: {megabytes:.1f} MB on disk", end="; ")
        print(f"analyze {ours}; loading alone {loading}; {lines} lines")


def log(folder: Path, rounds: int) -> None:
    block = "".join(
        f"[rank{n % 512}]:2026-03-12 09:14:07,{n % 1000:03} INFO step {n} | loss {9 / (n + 1):.4f} "
        f"| lr 3.0e-04 | grad norm {n % 97 / 50:.3f} | {4000 + n % 311} tokens/s | 61.2 GiB\n"
        for n in range(20_000)
    )
    with open(path := folder / "job.log", "w") as file:
        while file.tell() < 10**9:
            file.write(block)
        file.writelines(
            f"[rank{rank}]:[E312 09:24:07.1 ProcessGroupNCCL.cpp:689] [Rank {rank}] Watchdog "
            "caught collective operation timeout: WorkNCCL(SeqNum=58, OpType=REDUCE, NumelIn=64, "
            "NumelOut=64, Timeout(ms)=600000) ran for 600021 milliseconds before timing out.\n"
            for rank in range(512)
            if rank != 300
        )
    (needles := folder / "needles").write_text("\n".join(scan.needles()))
    grep = ["env", "LC_ALL=C", "grep", "-c", "-F", "-f", needles, path]
    pairs = [(analyze(path, 300), measure(grep)) for _ in range(rounds)]
    ours, theirs = map(middle, zip(*pairs, strict=True))
    print(f"1 GB log: analyze {ours}; grep {theirs}; ratio {ours.seconds / theirs.seconds:.1f}")


def tracebacks(folder: Path, rounds: int) -> None:
    """Every rank logs errors that it survives, and in the end one raises."""
    with open(path := folder / "job.log", "w") as file:
        for count in itertools.count():
            is_last = file.tell() > 10**8
            rank, outermost = (300, "<module>") if is_last else (count % 512, "load")
            lines = ["Traceback (most recent call last):"]
            for depth, function in enumerate([outermost, *["decode"] * 9]):
                place = f'File "/srv/job/m{depth}.py", line {count % 7 + 1}, in {function}'
                lines += [f"  {place}", f"    return stage_{depth}(sample)"]
            lines.append(f"ValueError: sample {count} is damaged")
            file.writelines(f"[rank{rank}]: {text}\n" for text in lines)
            if is_last:
                break
    grep = ["env", "LC_ALL=C", "grep", "-c", "-F", "Traceback", path]
    pairs = [(analyze(path, 300), measure(grep)) for _ in range(rounds)]
    ours, theirs = map(middle, zip(*pairs, strict=True))
    print(f"100 MB of tracebacks: analyze {ours}, {100 / ours.seconds:.1f} MB/s; grep {theirs}")


def main() -> None:
    parts = {part.__name__: part for part in (dumps, scaling, stacks, log, tracebacks)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="|".join(parts), default=list(parts))
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    print(f"{len(os.sched_getaffinity(0))} cores; median of {arguments.rounds}", flush=True)
    for name in arguments.parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](Path(folder), arguments.rounds)


if __name__ == "__main__":
    main()
