"""The helper program that pauses a process and reads its native stacks with pystack.

It reads one pid a line and answers each with a line of JSON. It runs apart from hangscope because
pystack can crash, and serves many processes because the first costs three times the others.

pystack's own pause sends SIGSTOP, which leaves the target stopped if pystack dies, and can swallow
a signal that arrives just then. So this program does the pausing, with PTRACE_SEIZE: no signal is
sent, and however the program ends the kernel lets the target go on as it was.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import functools
import json
import logging
import os
import resource
import signal
import sys
import time
from collections.abc import Iterator
from typing import NoReturn

from pystack.engine import NativeReportingMode, get_process_threads

_PTRACE_DETACH, _PTRACE_SEIZE, _PTRACE_INTERRUPT = 17, 0x4206, 0x4207
_ALL_THREADS = 0x40000000  # __WALL
_PR_SET_PDEATHSIG, _PR_SET_DUMPABLE = 1, 4
_libc = ctypes.CDLL(None, use_errno=True)


def _ptrace(request: int, tid: int, data: int = 0) -> None:
    if _libc.ptrace(*map(ctypes.c_long, (request, tid, 0, data))) == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _pause(tid: int) -> int:
    """Pause one thread. Returns the signal that it was about to take, if any."""
    _ptrace(_PTRACE_SEIZE, tid)
    _ptrace(_PTRACE_INTERRUPT, tid)
    # WNOWAIT leaves that signal with the thread, in case this program is killed.
    stop = os.waitid(os.P_PID, tid, os.WSTOPPED | os.WEXITED | os.WNOWAIT | _ALL_THREADS)
    if stop is None or stop.si_code != os.CLD_TRAPPED:
        raise OSError(errno.ESRCH, "the thread ended")
    return 0 if stop.si_status >> 8 else stop.si_status


@contextlib.contextmanager
def _paused(pid: int) -> Iterator[None]:
    pending_signals: dict[int, int] = {}
    try:
        while running := {int(t) for t in os.listdir(f"/proc/{pid}/task")} - set(pending_signals):
            for tid in running:
                pending_signals[tid] = _pause(tid)
        yield
    finally:
        for tid, pending in pending_signals.items():
            with contextlib.suppress(OSError):
                _ptrace(_PTRACE_DETACH, tid, pending)


def _answer(pid: int, outer_tids: dict[int, int]) -> bool:
    """Print a process's stacks, or why not. False in that case."""
    try:
        with _paused(pid):
            mode = NativeReportingMode.ALL
            threads = get_process_threads(pid, stop_process=False, native_mode=mode)
    except Exception as error:
        print(json.dumps({"error": str(error) or type(error).__name__}), flush=True)
        return False
    stacks = {
        outer_tids.get(thread.tid, thread.tid): [
            (f.symbol, f.library) for f in thread.native_frames
        ]
        for thread in threads
    }
    print(json.dumps({"threads": stacks}), flush=True)
    return True


def _foreign_namespaces(pid: int) -> list[str]:
    kinds = ["pid", "mnt"] if os.geteuid() == 0 else ["user", "pid", "mnt"]
    with contextlib.suppress(OSError):
        return [
            k for k in kinds if not os.path.samefile(f"/proc/{pid}/ns/{k}", f"/proc/self/ns/{k}")
        ]
    return []


@functools.cache
def _load_optional_libraries() -> None:
    """libdw loads libdebuginfod on first use. Inside a container, that would be the container's
    code, run with our rights; so use it once out here, on a process of our own."""
    is_ready, say_ready = os.pipe()
    if (sleeper := os.fork()) == 0:
        _libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        os.write(say_ready, b".")
        time.sleep(60)
        os._exit(0)
    try:
        os.read(is_ready, 1)  # until then its interpreter may be in no state to be read
        with _paused(sleeper):
            get_process_threads(sleeper, stop_process=False, native_mode=NativeReportingMode.ALL)
    finally:
        os.kill(sleeper, signal.SIGKILL)
        os.waitpid(sleeper, 0)


def _fork() -> bool | None:
    """None in the child, which dies with its parent; in the parent, whether the child succeeded."""
    if child := os.fork():
        return os.waitpid(child, 0)[1] == 0
    _libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    return None


def _answer_from_inside(pid: int, namespaces: list[str], deadline: float) -> NoReturn:
    """pystack opens libraries by path and takes thread ids from the interpreter, so a process in
    a container can only be read from within it."""
    try:
        outer_tids = {}
        for tid in os.listdir(f"/proc/{pid}/task"):
            with open(f"/proc/{pid}/task/{tid}/status", "rb") as status:
                ids = status.read().partition(b"\nNSpid:")[2].partition(b"\n")[0].split()
            outer_tids[int(ids[-1] if ids else tid)] = int(tid)
        root = os.open(f"/proc/{pid}/root", os.O_RDONLY)
        for namespace in [os.open(f"/proc/{pid}/ns/{kind}", os.O_RDONLY) for kind in namespaces]:
            if _libc.setns(namespace, 0) == -1:
                raise PermissionError
        os.fchdir(root)
        os.chroot(".")
    except OSError:
        os._exit(not _answer(pid, {}))  # the same files may be at the same paths
    _libc.prctl(_PR_SET_DUMPABLE, 0)  # nothing in the container may look into this process
    if (succeeded := _fork()) is None:  # only a child is in the new pid namespace
        signal.setitimer(signal.ITIMER_REAL, deadline)
        inner_pid = next(inner for inner, outer in outer_tids.items() if outer == pid)
        succeeded = _answer(inner_pid, outer_tids)
    os._exit(not succeeded)


def main(parent: int, deadline: float) -> None:
    _libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        return
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # writing a core would prolong the pause
    logging.disable()
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
    for line in sys.stdin:
        # The alarm kills this program, and so ends the pause, even if hangscope is suspended.
        signal.setitimer(signal.ITIMER_REAL, deadline)
        if namespaces := _foreign_namespaces(int(line)):
            _load_optional_libraries()
        if (succeeded := _fork() if namespaces else _answer(int(line), {})) is None:
            _answer_from_inside(int(line), namespaces, deadline)
        if not succeeded:
            return  # exiting is what surely releases every thread
        signal.setitimer(signal.ITIMER_REAL, 0)


if __name__ == "__main__":
    main(int(sys.argv[1]), float(sys.argv[2]))
