"""The longest that a healthy process stands still for its native stacks, beside two peers."""

from __future__ import annotations

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator

from hangscope.collectors.live.native import read_native_stacks
from hangscope.collectors.live.pyspy import find_py_spy
from hangscope.system.helpers import Helpers

THREADS = 500
# For each line of input, it prints the longest gap between two ticks since the last one.
TICKER = f"""
import select, sys, threading, time, torch
for _ in range({THREADS}):
    threading.Thread(target=threading.Event().wait, daemon=True).start()
longest, last = 0.0, time.monotonic()
while True:
    is_asked = select.select([0], [], [], 0.001)[0]
    longest, last = max(longest, (now := time.monotonic()) - last), now
    if is_asked and input():
        print(longest, flush=True)
        longest = 0.0
"""


@contextlib.contextmanager
def running(program: str) -> Iterator[subprocess.Popen[bytes]]:
    pipe = subprocess.PIPE
    with subprocess.Popen([sys.executable, "-c", program], stdin=pipe, stdout=pipe) as process:
        try:
            yield process
        finally:
            process.kill()


def with_hangscope(pid: int) -> None:
    with Helpers() as helpers:
        stacks = read_native_stacks({pid: ()}, helpers)[pid]
    if sum(map(bool, stacks.threads.values())) <= THREADS:
        sys.exit(f"not all stacks were read, so the pause means nothing: {stacks.error}")


def with_command(*words: object) -> Callable[[int], object]:
    return lambda pid: subprocess.run([*map(str, words), str(pid)], capture_output=True, check=True)


def longest_gap(ticker: subprocess.Popen[bytes]) -> float:
    assert ticker.stdin and ticker.stdout
    os.write(ticker.stdin.fileno(), b"?\n")
    return float(ticker.stdout.readline())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    readers = {
        "hangscope": with_hangscope,
        "py-spy": with_command(find_py_spy(), "dump", "--native", "--pid"),
        "pystack": with_command(sys.executable, "-m", "pystack", "remote", "--native-all"),
    }
    for load in (0, 4 * len(os.sched_getaffinity(0))):
        gaps: dict[str, list[float]] = {name: [] for name in readers}
        with running(TICKER) as ticker, contextlib.ExitStack() as busy:
            longest_gap(ticker)
            for _ in range(load):
                busy.enter_context(running("while True: pass"))
            for name in [*readers] * rounds:
                longest_gap(ticker)
                readers[name](ticker.pid)
                gaps[name].append(longest_gap(ticker))
        ours = statistics.median(gaps["hangscope"])
        for name, seconds in gaps.items():
            median = statistics.median(seconds)
            figures = f"{median * 1e3:.0f} ms, at most {max(seconds) * 1e3:.0f}"
            print(f"{load} busy processes, {name}: {figures}; ratio {ours / median:.3f}")


if __name__ == "__main__":
    main()
