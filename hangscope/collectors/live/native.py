"""Native stacks of all threads, from a few unwinder helpers that work side by side."""

from __future__ import annotations

import contextlib
import os
import re
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from functools import lru_cache
from queue import Empty, SimpleQueue

import msgspec

from hangscope.isolation import python_command, runs_module
from hangscope.model.capture import NativeFrame
from hangscope.system.deadline import call_within, map_within
from hangscope.system.helpers import Helpers, end

DEADLINE = 12.0  # for one process; nearly all of it goes to naming frames, with no pause
_BUDGET = 20.0  # no process is begun after this long
_MOST_LANES = 8
_UNWINDER = "hangscope.collectors.live.unwinder"
_INTERPRETER_SYMBOL = re.compile(
    r"_?Py|py(main|run|thread)_|pybind11::|run_(mod|eval)|.*vectorcall"
)


Threads = Mapping[int, Sequence[int]]  # thread ids by pid; an empty list means all threads


class NativeStacks(msgspec.Struct):
    threads: dict[int, list[NativeFrame]] = {}
    error: str | None = None


def read_native_stacks(
    pids: Threads, helpers: Helpers, restless: Threads | None = None
) -> dict[int, NativeStacks]:
    """Return the native stacks of these threads, or the error that prevented them, by pid.

    The `restless` threads have lately slept anew, read or written, and are not paused.
    """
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
                    problem = f"the unwinder did not start ({error.strerror})"
                    results[pid] = NativeStacks(error=problem)
                    continue
                results[pid] = _ask(unwinder, (pid, pids[pid], (restless or {}).get(pid, ())))
                if results[pid].error:
                    end(unwinder)
                    unwinder = None
        if unwinder:
            end(unwinder)

    lanes = min(len(pids), len(os.sched_getaffinity(0)), _MOST_LANES)
    map_within(_BUDGET + DEADLINE + 3, lane, range(lanes))
    return results


def is_unwinder(command: list[str]) -> bool:
    """Whether the command is any hangscope's unwinder, whose pause of a process ends by itself."""
    return runs_module(command, _UNWINDER)


def _unwinder_command() -> list[str]:
    return python_command(_UNWINDER, os.getpid())


def _ask(unwinder: subprocess.Popen[bytes], question: object) -> NativeStacks:
    assert unwinder.stdin and unwinder.stdout
    with contextlib.suppress(OSError):
        os.write(unwinder.stdin.fileno(), msgspec.json.encode(question) + b"\n")
    answer = call_within(DEADLINE, unwinder.stdout.readline)
    try:
        stacks = msgspec.json.decode(answer or b"", type=NativeStacks)
    except msgspec.DecodeError:
        end(unwinder)
        if answer is None:
            return NativeStacks(error=f"the unwinder gave no answer in {DEADLINE:g} s")
        if unwinder.returncode == -signal.SIGALRM:
            return NativeStacks(error="the host is too busy to keep a pause under 1 s")
        return NativeStacks(error="the unwinder crashed")
    if stacks.error:
        return NativeStacks(error=f"the unwinder failed ({stacks.error.splitlines()[0][:120]})")
    return NativeStacks({tid: _tidy(frames) for tid, frames in stacks.threads.items()})


def _tidy(frames: list[NativeFrame]) -> list[NativeFrame]:
    """Shorten the symbols, and drop the interpreter's frames, which the Python stack covers."""
    named = (NativeFrame(_short(f.symbol), f.library) for f in frames)
    return [frame for frame in named if not _INTERPRETER_SYMBOL.match(frame.symbol)]


@lru_cache(maxsize=4096)
def _short(symbol: str) -> str:
    """A C++ name without its parameters, which can run to kilobytes."""
    name = symbol.replace("(anonymous namespace)::", "")
    while (shorter := re.sub(r"<[^<>]*>", "", name)) != name:
        name = shorter
    return name.partition("(")[0].strip().rpartition(" ")[2][:200]
