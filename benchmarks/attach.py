"""Time `hangscope attach` on a hung 8-rank job, beside `py-spy dump --native` on each process."""

from __future__ import annotations

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from hangscope import demo
from hangscope.collectors.live.pyspy import find_py_spy
from hangscope.model import bundle

RANKS = 8


def time_attach(launcher: int) -> float:
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "hangscope", "attach", str(launcher), "--json"]
        began = time.perf_counter()
        result = subprocess.run([*command, "--out", out], capture_output=True, check=False)
        seconds = time.perf_counter() - began
        saved = [p for folder in Path(out).iterdir() for p in bundle.load(folder).processes]
    unwound = [p for p in saved if p.role == "rank" and all(t.native for t in p.threads)]
    if json.loads(result.stdout)["status"] != "hang" or len(unwound) != RANKS:
        sys.exit("attach did not reach a verdict with all native stacks, so its time means nothing")
    return seconds


def time_py_spy(pids: list[int]) -> float:
    began = time.perf_counter()
    for pid in pids:
        command = [str(find_py_spy()), "dump", "--native", "--pid", str(pid)]
        subprocess.run(command, capture_output=True, check=True)
    return time.perf_counter() - began


def describe(seconds: list[float]) -> str:
    return f"{statistics.median(seconds):.2f} s ({min(seconds):.2f} to {max(seconds):.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    print(f"{RANKS} ranks on {len(os.sched_getaffinity(0))} cores; median and range of {rounds}")
    for scenario in ("mismatch", "absent"):
        with demo.running(scenario, RANKS) as launcher:
            ranks = [child.pid for child in psutil.Process(launcher).children()]
            pairs = [(time_attach(launcher), time_py_spy(ranks)) for _ in range(rounds)]
        ours, theirs = (list(times) for times in zip(*pairs, strict=True))
        ratio = statistics.median(ours) / statistics.median(theirs)
        print(f"{scenario}: attach {describe(ours)}, py-spy {describe(theirs)}, ratio {ratio:.2f}")


if __name__ == "__main__":
    main()
