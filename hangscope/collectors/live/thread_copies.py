"""Copying each thread's registers and stack, so that unwinding them needs no pause.

Threads are paused one at a time, with PTRACE_SEIZE: no signal is sent, and however this process
ends, the kernel lets the thread go on as it was.
"""

from __future__ import annotations

import bisect
import contextlib
import ctypes
import errno
import os
import platform
import signal
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from hangscope.collectors.live.syscalls import read_syscall
from hangscope.memory.process import ProcessMemory
from hangscope.memory.reader import Unreadable
from hangscope.system import procfs

# The alarm then kills this process, which ends the pause even if hangscope is suspended.
LONGEST_PAUSE = 0.7
# For this long the main thread runs traced, so that whoever polls TracerPid can see the capture.
_NOTICE_SECONDS = 0.05
_PAUSING_SECONDS = 5.0  # on a crowded host each pause waits for a core; later threads get none
_TAKEN_SECONDS = 1.0  # to wait for another capture to let go of a thread
_LARGEST_STACK = 1 << 20
_RED_ZONE = 128
# The kernel resumes these after a pause. Others, such as epoll_wait, a long write, or a read from a
# socket with a timeout, would fail with EINTR or return early.
_RESUMED = {"futex", "sleep", "poll", "select", "pause", "sigsuspend", "wait4", "waitid", "flock"}
_RESUMED |= {"sched_yield", "restart_syscall", "ioctl", "open"}
_DETACH, _GETREGSET, _SEIZE, _INTERRUPT = 17, 0x4204, 0x4206, 0x4207
_ALL_THREADS = 0x40000000  # __WALL
_NT_PRSTATUS = 1
_libc = ctypes.CDLL(None, use_errno=True)


class _Processor(NamedTuple):
    registers: Sequence[int]  # by DWARF's numbers, each one's place in the kernel's list
    stack_pointer: int  # DWARF's number
    counter: int  # its place in the kernel's list


_PROCESSORS = {
    "x86_64": _Processor((10, 12, 11, 5, 13, 14, 4, 19, 9, 8, 7, 6, 3, 2, 1, 0, 16), 7, 16),
    "aarch64": _Processor(range(32), 31, 32),
}


class ThreadCopy(NamedTuple):
    counter: int
    registers: dict[int, int]  # by DWARF's numbers
    stack_start: int
    stack: bytes


def copy_threads(
    pid: int, tids: Sequence[int], mapping_ends: Sequence[int]
) -> dict[int, ThreadCopy]:
    """Without `tids`, all. Raises OSError. Threads that end meanwhile are left out."""
    if (processor := _PROCESSORS.get(platform.machine())) is None:
        raise OSError(errno.ENOSYS, f"the registers of {platform.machine()} are not known")
    copies, last_pause = {}, time.monotonic() + _PAUSING_SECONDS

    def copy(counter: int, registers: dict[int, int]) -> ThreadCopy:
        pointer = registers[processor.stack_pointer]
        start, end = pointer - _RED_ZONE, mapping_ends[bisect.bisect(mapping_ends, pointer)]
        stack = memory.read(start, min(end - start, _LARGEST_STACK))
        return ThreadCopy(counter, registers, start, stack)

    with ProcessMemory(pid) as memory:
        alive = set(procfs.numbered(f"/proc/{pid}/task"))
        for tid in sorted(alive.intersection(tids or alive), key=lambda tid: (tid != pid, tid)):
            with contextlib.suppress(ProcessLookupError, ChildProcessError, Unreadable, IndexError):
                if time.monotonic() < last_pause and _bears_a_pause(pid, tid):
                    with _paused(tid, _NOTICE_SECONDS if _is_sleeping_main(pid, tid) else 0.0):
                        listed = _read_registers(tid)
                        registers = {n: listed[at] for n, at in enumerate(processor.registers)}
                        copies[tid] = copy(listed[processor.counter], registers)
                else:
                    # Of a sleeping thread, /proc shows two registers. Most code needs no more.
                    shown = procfs.read(f"/proc/{pid}/task/{tid}/syscall").split()
                    pointer, counter = int(shown[1:][-2], 16), int(shown[-1], 16)
                    copies[tid] = copy(counter, {processor.stack_pointer: pointer})
    return copies


def _is_sleeping_main(pid: int, tid: int) -> bool:
    """One that runs could enter a call that bears no pause, meanwhile."""
    return tid == pid and read_syscall(pid, tid, None) is not None


def _bears_a_pause(pid: int, tid: int) -> bool:
    if (stat := procfs.stat(pid, tid)) is None or stat.state in "DZX":
        return False
    if (call := read_syscall(pid, tid, None)) is None or call.name in _RESUMED:
        return True
    is_read = call.name in ("read", "readv") and call.argument is not None
    return is_read and not procfs.socket_inodes(pid, [call.argument or 0])


@contextlib.contextmanager
def _paused(tid: int, notice: float) -> Iterator[None]:
    _seize(tid)
    signal.setitimer(signal.ITIMER_REAL, LONGEST_PAUSE)
    pending = 0
    try:
        time.sleep(notice)
        _ptrace(_INTERRUPT, tid)
        # WNOWAIT leaves a signal that it was about to take with it, in case we are killed.
        stop = os.waitid(os.P_PID, tid, os.WSTOPPED | os.WEXITED | os.WNOWAIT | _ALL_THREADS)
        if stop is None or stop.si_code != os.CLD_TRAPPED:
            os.waitid(os.P_PID, tid, os.WEXITED | _ALL_THREADS)  # until then its parent cannot
            raise ProcessLookupError
        pending = 0 if stop.si_status >> 8 else stop.si_status
        yield
    finally:
        with contextlib.suppress(OSError):
            _ptrace(_DETACH, tid, data=pending)
        signal.setitimer(signal.ITIMER_REAL, 0)


def _seize(tid: int) -> None:
    deadline = time.monotonic() + _TAKEN_SECONDS
    while True:
        try:
            return _ptrace(_SEIZE, tid)
        except PermissionError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.02)


def _read_registers(tid: int) -> list[int]:
    listed = (ctypes.c_uint64 * 34)()
    vector = (ctypes.c_size_t * 2)(ctypes.addressof(listed), ctypes.sizeof(listed))
    _ptrace(_GETREGSET, tid, _NT_PRSTATUS, ctypes.addressof(vector))
    return list(listed)


def _ptrace(request: int, tid: int, address: int = 0, data: int = 0) -> None:
    if _libc.ptrace(*map(ctypes.c_long, (request, tid, address, data))) == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
