"""Trying a capture on a process of our own, to find what would block one of a real job."""

from __future__ import annotations

import os
import platform
import shutil
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from hangscope.collectors.live import access, native, pyspy
from hangscope.isolation import python_command
from hangscope.system import procfs
from hangscope.system.deadline import call_within
from hangscope.system.helpers import Helpers

_REINSTALL = "reinstall it with `pip install --force-reinstall {}` in hangscope's environment"
_LEAST_FREE_BYTES = 50 << 20


@dataclass(frozen=True)
class Check:
    name: str
    result: Literal["ok", "warning", "blocked"]
    detail: str
    remedy: str | None = None


def run_checks() -> Iterator[Check]:
    yield _system()
    yield _permission()
    with Helpers() as helpers:
        subject = helpers.start(python_command(__name__))
        assert subject.stdout
        call_within(10, subject.stdout.readline)
        yield _python_stacks(subject.pid, helpers)
        yield _native_stacks(subject.pid, helpers)
    yield _disk()


def main() -> None:
    """Run as the process on which the capture is tried: print a line, then wait on stdin."""
    print(flush=True)
    sys.stdin.read()


def _system() -> Check:
    system = f"Linux {platform.release()} on {platform.machine()}"
    if procfs.stat(os.getpid()) is None:
        return Check("system", "blocked", "/proc is not mounted", "run `mount -t proc proc /proc`")
    if not procfs.read("/proc/self/syscall"):
        detail = f"{system} does not show system calls, as in gVisor"
        return Check("system", "warning", detail, "expect findings of lower confidence")
    return Check("system", "ok", system)


def _permission() -> Check:
    if restriction := access.general_restriction("PID"):
        return Check("ptrace", "blocked", restriction.problem, restriction.remedy)
    whose = "any user's" if access.can_trace_anything() else "your own"
    return Check("ptrace", "ok", f"{whose} processes may be read")


def _python_stacks(pid: int, helpers: Helpers) -> Check:
    try:
        pyspy.dump(pid, helpers)
    except pyspy.SpyError as error:
        return Check("Python stacks", "blocked", str(error), _remedy("py-spy", str(error)))
    return Check("Python stacks", "ok", f"read with {pyspy.find_py_spy()}")


def _native_stacks(pid: int, helpers: Helpers) -> Check:
    if error := native.read_native_stacks({pid: ()}, helpers)[pid].error:
        return Check("native stacks", "warning", error, _remedy("pystack", error))
    return Check("native stacks", "ok", "read with pystack's libdw")


def _remedy(package: str, error: str) -> str:
    if "permi" in error.lower():
        return "allow ptrace; in a container, start it with `--cap-add SYS_PTRACE`"
    return _REINSTALL.format(package)


def _disk() -> Check:
    remedy = "pass `--out DIR` to save bundles elsewhere"
    if not os.access(".", os.W_OK):
        return Check("bundles", "warning", "this folder is not writable", remedy)
    free = shutil.disk_usage(".").free
    if free < _LEAST_FREE_BYTES:
        return Check("bundles", "warning", f"only {free >> 20} MiB is free here", remedy)
    return Check("bundles", "ok", f"{free / (1 << 30):.1f} GiB is free in this folder")
