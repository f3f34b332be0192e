"""Finding when each thread last ran, which may be hours before the capture began.

The scheduler notes that by the clock of the thread's last processor. A pause makes a thread run, so
what was known before one is kept in a file, for later captures.
"""

from __future__ import annotations

import contextlib
import os
import re
import time
from collections.abc import Iterable, Mapping
from functools import cached_property, lru_cache
from pathlib import Path

import msgspec

from hangscope.collectors.live.syscalls import read_syscall
from hangscope.collectors.live.thread_copies import RESUMED
from hangscope.model.capture import Thread
from hangscope.system import procfs
from hangscope.system.deadline import call_within
from hangscope.system.folders import private_folders

_LAST_RUN = re.compile(r"^se\.exec_start\s*:\s*([\d.]+)", re.MULTILINE)
_CLOCK_DEADLINE = 0.25  # a real-time task may keep us off its processor
_CLOCK_LIFE = 60.0  # seconds, in which a processor's clock falls behind by little
_SWITCHES_OF_A_PAUSE = 2
_FOLDER = "ages"
_LONGEST_KEPT = 86400.0

# By thread id: how often it had gone to sleep after a pause, and when it last ran before that.
_Kept = dict[int, tuple[int, float]]


class Ages:
    """Follows when the threads of one process last ran. `began` is the capture's monotonic time."""

    def __init__(self, process: procfs.Stat, began: float) -> None:
        self._pid, self._began = process.pid, began
        self._name = _file_name(process)

    def note(self, threads: Mapping[int, Thread], looks: Mapping[int, procfs.ThreadLook]) -> None:
        """Set `ran_at` on the threads that are new, or have run since their last sample."""
        for tid, thread in threads.items():
            then, now = thread.samples[-2:][0], thread.samples[-1]
            if now.state == "R":
                thread.ran_at = now.at
            elif then is now or (then.switches, then.cpu_ns) != (now.switches, now.cpu_ns):
                switches, ran_at = self._kept.get(tid, (None, None))
                if switches != now.switches:
                    ran_at = _last_run(self._pid, tid, looks[tid].processor)
                thread.ran_at = ran_at and min(round(ran_at - self._began, 1), now.at)

    @cached_property
    def _kept(self) -> _Kept:
        with contextlib.suppress(OSError, StopIteration, msgspec.DecodeError):
            path = Path(next(private_folders(_FOLDER)), self._name)
            return msgspec.json.decode(path.read_bytes(), type=_Kept)
        return {}

    def keep(self, threads: Iterable[Thread]) -> None:
        """Save the ages of the threads that only a pause has woken since their last sample."""
        kept: _Kept = {}
        for thread in threads:
            if thread.ran_at is None or not thread.syscall or thread.syscall.name not in RESUMED:
                continue
            status = procfs.fields(f"/proc/{self._pid}/task/{thread.tid}/status")
            switches = int(status.get("voluntary_ctxt_switches", 0))
            if switches - thread.samples[-1].switches in (0, _SWITCHES_OF_A_PAUSE):
                call = read_syscall(self._pid, thread.tid, None)
                if call and call.argument == thread.syscall.argument:
                    kept[thread.tid] = switches, self._began + thread.ran_at
        with contextlib.suppress(OSError, StopIteration):
            Path(next(private_folders(_FOLDER)), self._name).write_bytes(msgspec.json.encode(kept))


def forget_ended_processes() -> None:
    """Remove the files of processes that have ended, and old ones from other containers."""
    with contextlib.suppress(OSError, StopIteration, ValueError):
        for path in Path(next(private_folders(_FOLDER))).iterdir():
            namespace, pid, _ = path.name.split("-")
            if namespace == _namespace():
                is_over = not (stat := procfs.stat(int(pid))) or _file_name(stat) != path.name
            else:
                is_over = time.time() - path.stat().st_mtime > _LONGEST_KEPT
            if is_over:
                path.unlink(missing_ok=True)


def _file_name(process: procfs.Stat) -> str:
    return f"{_namespace()}-{process.pid}-{process.start_ticks}"


def _namespace() -> str:
    return procfs.link("/proc/self/ns/pid").strip("pid:[]")


def _last_run(pid: int, tid: int, processor: int) -> float | None:
    """Return the monotonic time at which a thread last ran, or None if the kernel does not say."""
    if not (ran_at := _by_its_clock(f"/proc/{pid}/task/{tid}")):
        return None
    lag = _lag_of(processor, time.monotonic() // _CLOCK_LIFE)
    stat = procfs.stat(pid, tid)
    is_same_clock = stat is not None and stat.processor == processor
    return ran_at + lag if lag is not None and is_same_clock else None


def _by_its_clock(task: str) -> float | None:
    found = _LAST_RUN.search(procfs.read(f"{task}/sched"))
    return float(found[1]) / 1000 if found else None


@lru_cache(maxsize=1024)
def _lag_of(processor: int, _period: float) -> float | None:
    """Return how far a processor's clock is behind: it leaves out interrupts and stolen time.

    Only a thread that runs there can read it, so this is None for a processor that is closed to us.
    """

    def measure() -> float | None:
        with contextlib.suppress(OSError):
            os.sched_setaffinity(0, {processor})  # of this short-lived thread alone
            os.sched_yield()
            now = _by_its_clock("/proc/thread-self")
            return now and time.monotonic() - now
        return None

    return call_within(_CLOCK_DEADLINE, measure)
