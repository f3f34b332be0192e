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
    r"_?Py|py(main|run|thread)_|pybind11::|run_(mod|eval)|.*vectorcall|__Pyx_"
)
# These say that the code under them has interrupted the code above.
_INTERRUPTION = re.compile(r"_?PyGC_Collect|_Py_RunGC|_?PyErr_CheckSignals|Py_Finalize")
_CYTHON = re.compile(r"__pyx_(?:f|pf|pw|gb|tp_(\w+?))_(\d.*)")
_RUST_HASH = re.compile(r"::h[0-9a-f]{16}(\..*)?$")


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
    kept: list[NativeFrame] = []
    for frame in frames:
        symbol = _short(frame.symbol)
        if _INTERRUPTION.match(symbol) or not _INTERPRETER_SYMBOL.match(symbol):
            kept.append(NativeFrame(symbol, frame.library))
        elif kept and symbol.startswith("_PyEval_EvalFrame"):
            kept[-1].calls_python = True
    return kept


@lru_cache(maxsize=4096)
def _short(symbol: str) -> str:
    """Return a function's name as its source has it, without parameters, which can be long."""
    if cython := _CYTHON.fullmatch(symbol):
        return ".".join([*_cython_path(cython[2]), *([f"__{cython[1]}__"] if cython[1] else [])])
    name = _RUST_HASH.sub("", symbol.replace("(anonymous namespace)::", ""))
    while (shorter := re.sub(r"<[^<>]*>", "", name)) != name:
        name = shorter
    return name.partition("(")[0].strip().rpartition(" ")[2][:200]


def _cython_path(text: str) -> list[str]:
    """Split a name such as `3pkg_4Lock_5acquire`, in which each scope follows its length."""
    rest = text.lstrip("0123456789")
    length = int(text[: len(text) - len(rest)] or 0)
    if length and rest[length : length + 1] == "_" and rest[length + 1 :].strip("_"):
        return [rest[:length], *_cython_path(rest[length + 1 :])]
    return [rest.partition(".")[0]]
