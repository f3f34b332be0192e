"""Measuring how much stack each sleeping thread uses.

Equal depths show, without a pause, which threads are likely to have the same native stack.
"""

from __future__ import annotations

import bisect
import re
from collections.abc import Iterable

from hangscope.model.capture import Thread
from hangscope.system import procfs

_ANONYMOUS_END = re.compile(r"-(\w+) rw-p 00000000 00:00 0")


class Depths:
    """Measures the stack depths of one process, and keeps each stack's bottom between samples."""

    def __init__(self) -> None:
        self._bottoms: dict[int, int] = {}

    def note(self, process: procfs.Stat, threads: Iterable[Thread]) -> None:
        """Set `syscall.depth` on each thread that is in a system call."""
        pid, ends = process.pid, list[int]()
        self._bottoms[pid] = process.stack_start
        for thread in threads:
            shown = thread.syscall and procfs.read(f"/proc/{pid}/task/{thread.tid}/syscall").split()
            if not (thread.syscall and shown and len(shown) > 2):
                continue
            pointer = int(shown[-2], 16)
            if thread.tid not in self._bottoms:
                ends = ends or _mapping_ends(pid)
                self._bottoms[thread.tid] = ends[bisect.bisect(ends, pointer)]
            depth = self._bottoms[thread.tid] - pointer
            thread.syscall.depth = depth if 0 < depth < 1 << 32 else 0


def _mapping_ends(pid: int) -> list[int]:
    ends = _ANONYMOUS_END.findall(procfs.read(f"/proc/{pid}/maps"))
    return [*(int(end, 16) for end in ends), 1 << 64]
