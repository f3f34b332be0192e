"""Native stacks of all threads, from a few unwinder helpers that work side by side."""

from __future__ import annotations

import contextlib
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from functools import lru_cache
from queue import Empty, SimpleQueue

import msgspec

from hangscope.collectors.live.deadline import call_within, map_within
from hangscope.collectors.live.helpers import Helpers, end
from hangscope.model import NativeFrame

DEADLINE = 10.0  # for one process, and so its longest pause
_BUDGET = 20.0  # no process is begun after this long
_MOST_LANES = 8
_INTERPRETER_SYMBOL = re.compile(
    r"_?Py|py(main|run|thread)_|pybind11::|run_(mod|eval)|.*vectorcall"
)


class NativeStacks(msgspec.Struct):
    threads: dict[int, list[NativeFrame]] = {}
    error: str | None = None


def read_native_stacks(pids: Sequence[int], helpers: Helpers) -> dict[int, NativeStacks]:
    results = {pid: NativeStacks(error=f"no time was left after {_BUDGET:g} s") for pid in pids}
    waiting: SimpleQueue[int] = SimpleQueue()
    for pid in pids:
        waiting.put(pid)
    last_start = time.monotonic() + _BUDGET

    # A helper dies with the thread that started it, so each lane keeps to its own.
    def lane(_: int) -> None:
        unwinder = None
        with contextlib.suppress(Empty):
            while time.monotonic() < last_start:
                pid = waiting.get_nowait()
                try:
                    unwinder = unwinder or helpers.start(_unwinder_command())
                except OSError as error:
                    results[pid] = NativeStacks(error=f"pystack did not start ({error.strerror})")
                    continue
                results[pid] = _ask(unwinder, pid)
                if results[pid].error:
                    end(unwinder)
                    unwinder = None
        if unwinder:
            end(unwinder)

    lanes = min(len(pids), len(os.sched_getaffinity(0)), _MOST_LANES)
    map_within(_BUDGET + DEADLINE + 5, lane, range(lanes))
    return results


def is_unwinder(command: Sequence[str]) -> bool:
    """Whether this is the helper of some hangscope, whose pause ends by itself."""
    return any(word.endswith("/live/unwinder.py") for word in command[1:2])


def _unwinder_command() -> list[str]:
    # By path, not with -m, which would import modules from the job's working folder.
    program = os.path.join(os.path.dirname(__file__), "unwinder.py")
    return [sys.executable, program, str(os.getpid()), str(DEADLINE)]


def _ask(unwinder: subprocess.Popen[bytes], pid: int) -> NativeStacks:
    assert unwinder.stdin and unwinder.stdout
    with contextlib.suppress(OSError):
        os.write(unwinder.stdin.fileno(), b"%d\n" % pid)
    answer = call_within(DEADLINE + 2, unwinder.stdout.readline)
    try:
        stacks = msgspec.json.decode(answer or b"", type=NativeStacks)
    except msgspec.DecodeError:
        end(unwinder)
        if answer is None or unwinder.returncode == -signal.SIGALRM:
            return NativeStacks(error=f"pystack gave no answer in {DEADLINE:g} s")
        return NativeStacks(error="pystack crashed")
    if stacks.error:
        return NativeStacks(error=f"pystack failed ({stacks.error.splitlines()[0][:120]})")
    return NativeStacks({tid: _tidy(frames) for tid, frames in stacks.threads.items()})


def _tidy(frames: list[NativeFrame]) -> list[NativeFrame]:
    """Without the interpreter's own frames, for which the Python stack stands."""
    named = (NativeFrame(_short(f.symbol), f.library.rpartition("/")[2]) for f in frames)
    return [frame for frame in named if not _INTERPRETER_SYMBOL.match(frame.symbol)]


@lru_cache(maxsize=4096)
def _short(symbol: str) -> str:
    """A C++ name without its parameters, which can run to kilobytes."""
    name = symbol.replace("(anonymous namespace)::", "").partition("@")[0]
    while (shorter := re.sub(r"<[^<>]*>", "", name)) != name:
        name = shorter
    return name.partition("(")[0].strip().rpartition(" ")[2][:200]
