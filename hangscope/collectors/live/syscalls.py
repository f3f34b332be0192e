"""Naming the system call in which a thread is blocked, and finding when it times out."""

from __future__ import annotations

import contextlib
import ctypes
import os
import platform
import re
import struct
import time

from hangscope.memory.reader import Memory, Unreadable
from hangscope.model.capture import Syscall
from hangscope.system import procfs

# The calls that block: name, x86-64 number, AArch64 number.
_CALLS = [
    ("read", 0, 63), ("write", 1, 64), ("open", 2, None), ("close", 3, 57), ("stat", 4, None),
    ("poll", 7, None), ("ioctl", 16, 29), ("pread", 17, 67), ("pwrite", 18, 68), ("readv", 19, 65),
    ("writev", 20, 66), ("select", 23, None), ("sched_yield", 24, 124), ("pause", 34, None),
    ("nanosleep", 35, 101), ("connect", 42, 203), ("accept", 43, 202), ("sendto", 44, 206),
    ("recvfrom", 45, 207), ("sendmsg", 46, 211), ("recvmsg", 47, 212), ("clone", 56, 220),
    ("vfork", 58, None), ("wait4", 61, 260), ("fcntl", 72, 25), ("flock", 73, 32),
    ("fsync", 74, 82), ("fdatasync", 75, 83), ("sigtimedwait", 128, 137), ("sigsuspend", 130, 133),
    ("futex", 202, 98), ("getdents", 217, 61), ("restart_syscall", 219, 128),
    ("clock_nanosleep", 230, 115), ("epoll_wait", 232, None), ("waitid", 247, 95),
    ("open", 257, 56), ("stat", 262, 79), ("select", 270, 72), ("poll", 271, 73),
    ("epoll_wait", 281, 22), ("accept", 288, 242), ("stat", 332, 291), ("clone", 435, 435),
    ("epoll_wait", 441, 441),
]  # fmt: skip
_NAMES = {
    "x86_64": {number: name for name, number, _ in _CALLS},
    "aarch64": {number: name for name, _, number in _CALLS if number is not None},
}.get(platform.machine(), {})
_TIMER_ABSTIME, _FUTEX_WAIT_BITSET, _FUTEX_PRIVATE, _FUTEX_CLOCK_REALTIME = 1, 9, 128, 256
_FUTEX_LOCK_PI, _FUTEX_WAITERS = 6, 1 << 31
_ON_ONE_DESCRIPTOR = {
    *("read", "write", "pread", "pwrite", "readv", "writev", "ioctl", "fsync", "fdatasync"),
    *(
        "connect",
        "accept",
        "sendto",
        "recvfrom",
        "sendmsg",
        "recvmsg",
        "flock",
        "fcntl",
        "getdents",
    ),
}
_MOST_DESCRIPTORS = 64
_POINTERS = range(1 << 36, 1 << 56)  # too long for a real timeout, too short for "for ever"
_WAITING_LOCKS = (7, 38)  # F_SETLKW, F_OFD_SETLKW
_X86_WITHOUT_FOLDER = (2, 4)  # open and stat, unlike openat
_TIMESPEC_POLLS = (271, 441) if platform.machine() == "x86_64" else (73, 441)
_X86_SELECT = 23  # the only one here whose timeout is in microseconds


class _MovedOn(Exception):
    """The thread has left its call, and its stack now holds something else than the timeout."""


def read_syscall(pid: int, tid: int, memory: Memory | None) -> Syscall | None:
    """Return the system call in which a thread is blocked, or None if it runs or is in none."""
    with contextlib.suppress(_MovedOn):
        return _read_syscall(pid, tid, memory)
    return None


def _read_syscall(pid: int, tid: int, memory: Memory | None) -> Syscall | None:
    values = procfs.read(f"/proc/{pid}/task/{tid}/syscall").split()
    if len(values) < 7:
        return None
    number, arguments = int(values[0]), [int(value, 16) for value in values[1:7]]
    kernel_function = procfs.read(f"/proc/{pid}/task/{tid}/wchan").strip("0") or None
    name = _NAMES.get(number, f"syscall {number}")
    if name == "restart_syscall":
        name = _restarted(kernel_function or "", arguments)

    def seconds(address: int, clock: int | None = None) -> float | None:
        if not (memory and (value := memory.words_or_none(address, 2))):
            return None
        if value[1] >= 10**9 or value[0] in _POINTERS:
            raise _MovedOn
        total = value[0] + value[1] / (1e6 if number == _X86_SELECT else 1e9)
        return round(total if clock is None else max(0.0, total - time.clock_gettime(clock)), 3)

    if name == "clock_nanosleep":
        is_absolute = arguments[1] & _TIMER_ABSTIME and arguments[0] in (0, 1)
        left = seconds(arguments[2], arguments[0] if is_absolute else None)
        return Syscall("sleep", None, left, kernel_function)
    if name == "nanosleep":
        return Syscall("sleep", None, seconds(arguments[0]), kernel_function)
    if name == "select" and arguments[0] == 0:  # `time.sleep` before Python 3.11
        return Syscall("sleep", None, seconds(arguments[4]), kernel_function)
    if name == "futex":
        clock = (
            time.CLOCK_REALTIME if arguments[1] & _FUTEX_CLOCK_REALTIME else time.CLOCK_MONOTONIC
        )
        left = seconds(arguments[3], clock if arguments[1] & 0x7F == _FUTEX_WAIT_BITSET else None)
        # A contended mutex holds 2, or if it is robust, its owner's id and the highest bit.
        is_contended = arguments[2] == 2 or bool(arguments[2] & _FUTEX_WAITERS)
        is_mutex_wait = (arguments[1] & 0x7F == 0 and is_contended) or arguments[
            1
        ] & 0x7F == _FUTEX_LOCK_PI
        futex = Syscall(name, arguments[0], left, kernel_function, is_mutex_wait=is_mutex_wait)
        futex.is_private = bool(arguments[1] & _FUTEX_PRIVATE)
        # `pthread_join` sleeps while the word holds the other thread's id.
        if (
            not futex.is_private
            and arguments[2] > 2
            and os.path.isdir(f"/proc/{pid}/task/{arguments[2]}")
        ):
            futex.joins = arguments[2]
        if tid == pid and arguments[1] & 0x7F == 0 and len(values) > 8:  # not through glibc's waits
            futex.library = procfs.library_at(pid, int(values[8], 16))
        return futex
    if name in ("open", "stat") and memory:
        address = arguments[0] if number in _X86_WITHOUT_FOLDER else arguments[1]
        return Syscall(name, None, None, kernel_function, path=_path(pid, address, memory))
    if name == "select":
        return Syscall(name, arguments[0], seconds(arguments[4]), kernel_function)
    if name in ("poll", "epoll_wait"):
        milliseconds = ctypes.c_int(arguments[2 if name == "poll" else 3]).value
        left = milliseconds / 1000 if milliseconds >= 0 else None
        if number in _TIMESPEC_POLLS:
            left = seconds(arguments[2 if name == "poll" else 3])
        return Syscall(name, arguments[0], left, kernel_function)
    if name == "fcntl" and arguments[1] in _WAITING_LOCKS:
        name = "flock"
    return Syscall(name, arguments[0] if name in _NAMES.values() else None, None, kernel_function)


def _path(pid: int, address: int, memory: Memory) -> str | None:
    with contextlib.suppress(Unreadable):
        rest_of_page = memory.read(address, 4096 - address % 4096)
        data = rest_of_page if b"\0" in rest_of_page else memory.read(address, 4096)
        path = data.partition(b"\0")[0].decode(errors="replace")
        return os.path.join(procfs.link(f"/proc/{pid}/cwd"), path) if path else None
    return None


def _restarted(kernel_function: str, arguments: list[int]) -> str:
    """Return the name of the call that a `restart_syscall` continues.

    A timed wait that was once paused resumes under that number, with its arguments kept.
    """
    if "futex" in kernel_function:
        return "futex"
    if "poll" in kernel_function:
        return "poll"
    if arguments[0] < 16:  # a clock; some kernels show no function for a sleep that was resumed
        return "clock_nanosleep"
    return "nanosleep" if "nanosleep" in kernel_function else "restart_syscall"


def awaited_descriptors(
    pid: int, tid: int, syscall: Syscall | None, memory: Memory | None
) -> list[int]:
    """The descriptors on which a blocked thread waits."""
    if syscall is None or syscall.argument is None:
        return []
    if syscall.name in _ON_ONE_DESCRIPTOR:
        return [syscall.argument]
    if syscall.name == "epoll_wait":
        watched = procfs.read(f"/proc/{pid}/fdinfo/{syscall.argument}")
        return [int(fd) for fd in re.findall(r"^tfd: +(\d+)", watched, re.MULTILINE)][
            :_MOST_DESCRIPTORS
        ]
    values = procfs.read(f"/proc/{pid}/task/{tid}/syscall").split()
    if memory is None or len(values) < 7 or syscall.name not in ("poll", "select"):
        return []
    first, second = int(values[1], 16), int(values[2], 16)
    with contextlib.suppress(Unreadable):
        if syscall.name == "poll":  # an array of (descriptor, events, returned events)
            polled = memory.read(first, 8 * min(second, _MOST_DESCRIPTORS))
            return [fd for fd, _ in struct.iter_unpack("=iI", polled) if fd >= 0]
        readable = int.from_bytes(memory.read(second, (min(first, 1024) + 7) // 8), "little")
        return [fd for fd in range(readable.bit_length()) if readable >> fd & 1][:_MOST_DESCRIPTORS]
    return []
