"""Telling whether a job reacts to Ctrl+C. If it does it is left alone, and otherwise it is ended.

A job that cannot be read counts as reacting, since a second Ctrl+C costs less than a checkpoint.
"""

from __future__ import annotations

import contextlib
import os
import signal
import time
from collections.abc import Sequence

from hangscope.collectors.live import signal_handlers
from hangscope.collectors.live.descriptors import has_attended_terminal
from hangscope.collectors.live.identity import ancestors_of
from hangscope.collectors.live.member import Member
from hangscope.collectors.live.syscalls import awaited_descriptors, read_syscall
from hangscope.memory.objects import Interpreter
from hangscope.memory.process import ProcessMemory
from hangscope.memory.reader import Unreadable
from hangscope.system import procfs
from hangscope.system.deadline import call_within

_READ_SECONDS = 2.0
_LEAST_SAVED = 1 << 20  # bytes between two checks; logging is less
_FORGOTTEN_SECONDS = 600.0


class Interrupt:
    def __init__(self, job: int, *, is_for_group: bool) -> None:
        """`job` is the process to which the signal was passed on, unless the whole group had it."""
        self.at = self.reacted_at = time.monotonic()
        self.has_reacted = self.has_prompted = False
        self._group = os.getpgrp() if is_for_group else None
        self._ticks = int(time.clock_gettime(time.CLOCK_BOOTTIME) * os.sysconf("SC_CLK_TCK"))
        self._reached = {job}
        self._written: dict[int, int] = {}

    def is_over(self, grace: float) -> bool:
        """Whether the job has gone on, so that another Ctrl+C is a first one again."""
        age = time.monotonic() - self.at
        return self.has_reacted and age > (grace if self.has_prompted else _FORGOTTEN_SECONDS)

    def look(self, members: Sequence[Member]) -> None:
        """Check whether the job's processes have reacted to Ctrl+C, or prompt at the terminal."""
        living = [member for member in members if not member.stat.is_zombie]
        self.has_reacted = call_within(_READ_SECONDS, lambda: self._reacts(living)) is not False
        self.has_prompted |= self.has_reacted and any(map(_reads_terminal, living))
        if self.has_reacted:
            self.reacted_at = time.monotonic()

    def _reacts(self, members: Sequence[Member]) -> bool:
        by_pid = {member.pid: member for member in members}
        above = {member: list(ancestors_of(member, by_pid)) for member in members}
        old = [member for member in members if member.stat.start_ticks < self._ticks]
        for member in sorted(old, key=lambda member: len(above[member])):
            is_told = any(p.pid in self._reached and _passes_on(p) for p in above[member][:1])
            if is_told or member.stat.group == self._group:
                self._reached.add(member.pid)
        # A launcher or a shell that waits for a Python program says nothing of that program.
        waiting = {a for m in old if m.is_python for a in above[m] if _passes_on(a)}
        reached = [member for member in old if member.pid in self._reached]
        return (
            self._saves(members)
            or any(_has_reacted(member) for member in reached if member not in waiting)
            or any(_is_sequel(above[member]) for member in members if member not in old)
        )

    def _saves(self, members: Sequence[Member]) -> bool:
        """Return whether a process has written enough since the last check to be saving.

        A program may well ignore Ctrl+C for as long as it writes a checkpoint.
        """
        earlier = self._written
        self._written = {
            member.pid: int(procfs.fields(f"/proc/{member.pid}/io").get("wchar", 0))
            for member in members
        }
        return any(n - earlier.get(pid, n) >= _LEAST_SAVED for pid, n in self._written.items())


def _passes_on(member: Member) -> bool:
    return member.is_launcher or not member.is_python


def _is_sequel(ancestors: Sequence[Member]) -> bool:
    """Return whether a new process was started by a shell's `trap` or by a program now ended."""
    return not ancestors or not any(a.is_python or _lists(a.pid, "SigIgn") for a in ancestors)


def _lists(pid: int, mask: str) -> bool:
    return signal.SIGINT in procfs.signals(pid, mask)


def _has_reacted(member: Member) -> bool:
    if _lists(member.pid, "ShdPnd"):  # it blocks the signal, or is stopped
        return False
    is_ignored = _lists(member.pid, "SigIgn")
    if member.is_python:
        with contextlib.suppress(OSError, Unreadable), ProcessMemory(member.pid) as memory:
            if is_ignored:  # Lightning does so from the first one on, while it saves
                return signal_handlers.is_handling_interrupt(Interpreter(memory))
            return signal_handlers.has_handled(memory, signal.SIGINT)
    return not is_ignored


def _reads_terminal(member: Member) -> bool:
    call = read_syscall(member.pid, member.pid, None)
    is_selecting = call is not None and call.name in ("select", "poll", "epoll_wait")  # readline
    is_reading = awaited_descriptors(member.pid, member.pid, call, None) == [0]
    is_typed = procfs.link(f"/proc/{member.pid}/fd/0").startswith(("/dev/pts/", "/dev/tty"))
    is_waiting = (is_reading and is_typed) or (is_selecting and has_attended_terminal(member.pid))
    return member.is_python and is_waiting
