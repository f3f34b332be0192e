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
import json
import logging
import os
import resource
import signal
import sys
from collections.abc import Iterator

_PTRACE_DETACH, _PTRACE_SEIZE, _PTRACE_INTERRUPT = 17, 0x4206, 0x4207
_ALL_THREADS = 0x40000000  # __WALL
_PR_SET_PDEATHSIG = 1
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


def _native_stacks(pid: int) -> dict[int, list[tuple[str, str]]]:
    from pystack.engine import NativeReportingMode, get_process_threads

    with _paused(pid):
        threads = get_process_threads(pid, stop_process=False, native_mode=NativeReportingMode.ALL)
    return {t.tid: [(frame.symbol, frame.library) for frame in t.native_frames] for t in threads}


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
        try:
            print(json.dumps({"threads": _native_stacks(int(line))}), flush=True)
        except Exception as error:
            print(json.dumps({"error": str(error) or type(error).__name__}), flush=True)
            return  # exiting is what surely releases every thread
        signal.setitimer(signal.ITIMER_REAL, 0)


if __name__ == "__main__":
    main(int(sys.argv[1]), float(sys.argv[2]))
