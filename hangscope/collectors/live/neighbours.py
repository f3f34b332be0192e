"""The process on this host for which a thread waits, through a connection, pipe or file lock.

It may be no part of the job, so all that is kept of it is its name and whether it is at work.
"""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple, get_args

from hangscope.collectors.live import sockets
from hangscope.collectors.live.syscalls import read_syscall
from hangscope.frames import PROCESS_MESSAGE, user_frames
from hangscope.memory.process import ProcessMemory
from hangscope.model.capture import SHORT_WAIT, Peer, PeerActivity, Thread
from hangscope.plugins.sockets.facts import is_zeromq_thread
from hangscope.system import procfs

_BUSY_SHARE = 0.05  # of a core
_BUSY_BYTES_PER_SECOND = 4096
_MOST_PROCESSES, _MOST_THREADS = 256, 64


class _End(NamedTuple):
    """The other end of a wait, as the links in /proc/PID/fd name it."""

    target: str
    has_accepted: bool = True


class _Reading(NamedTuple):
    at: float
    cpu_seconds: float
    moved_bytes: int
    pids: frozenset[int]
    switches: dict[int, int]  # of its sleeping threads


class Neighbours:
    def __init__(self) -> None:
        self.zeromq_peers: dict[int, list[int]] = {}
        self._owners: dict[str, list[int]] = {}
        self._readings: dict[int, _Reading] = {}

    def look(self, threads: Mapping[int, list[Thread]], inner_pipes: Collection[str]) -> None:
        """Set each waiting thread's `peer` to the process at the other end of its wait.

        `threads` are by pid. `inner_pipes` are skipped, since the job itself has both of their
        ends.
        """
        waiting = [(pid, t) for pid, own in threads.items() for t in own if _stands(pid, t)]
        ends = [list(_other_ends(pid, thread, inner_pipes)) for pid, thread in waiting]
        brokered = {
            pid: [end.target for t in own if is_zeromq_thread(t) for end in _other_ends(pid, t, ())]
            for pid, own in threads.items()
        }
        targets = {end.target for own in ends for end in own}
        self._find_owners(targets.union(*brokered.values()))
        self.zeromq_peers = {
            pid: sorted({owner for target in own for owner in self._owners[target]})
            for pid, own in brokered.items()
        }
        earlier, self._readings = self._readings, {}
        activities: dict[int, PeerActivity] = {}
        for (pid, thread), own in zip(waiting, ends, strict=True):
            others = [
                (owner, end.has_accepted)
                for end in own
                for owner in self._owners[end.target]
                if owner not in threads or end.target.startswith("socket")
            ]
            if thread.file_lock and thread.file_lock.holder not in (None, pid):
                others.append((thread.file_lock.holder or 0, True))
            peers = []
            for other, has_accepted in others:
                if other not in activities:
                    activities[other] = self._activity(other, earlier.get(other), threads)
                if stat := procfs.stat(other):
                    peers.append(Peer(other, stat.name, activities[other], has_accepted))
            order = get_args(PeerActivity)
            thread.peer = min(peers, key=lambda peer: order.index(peer.activity), default=None)

    def _find_owners(self, targets: set[str]) -> None:
        found: dict[str, list[int]] = {target: [] for target in targets - self._owners.keys()}
        for pid in procfs.numbered("/proc") if found else ():
            for number in procfs.numbered(f"/proc/{pid}/fd") if pid != os.getpid() else ():
                if (target := procfs.link(f"/proc/{pid}/fd/{number}")) in found:
                    found[target].append(pid)
        self._owners = {t: found[t] if t in found else self._owners[t] for t in targets}

    def _activity(self, pid: int, then: _Reading | None, job: Collection[int]) -> PeerActivity:
        family = _family(pid)
        # A shell or test runner above the job waits and polls for the job itself.
        is_above = pid not in job and any(member in job for member in family)
        now = self._readings[pid] = _read([pid] if is_above else family)
        if then is None:
            return "unknown"
        seconds = now.at - then.at
        if (
            now.cpu_seconds - then.cpu_seconds > _BUSY_SHARE * seconds
            or now.moved_bytes - then.moved_bytes
            > _BUSY_BYTES_PER_SECOND * seconds * (1 + is_above)
            or now.pids - then.pids
        ):
            return "working"
        if now.switches.items() & then.switches.items() if is_above else now.switches:
            return "sleeping"
        return "unknown" if _has_timers(pid) else "still"


def _stands(pid: int, thread: Thread) -> bool:
    is_waiting = bool(thread.descriptors or thread.file_lock)
    return is_waiting and (thread.tid == pid or bool(user_frames(thread.frames)))


def _other_ends(pid: int, thread: Thread, inner_pipes: Collection[str]) -> Iterator[_End]:
    for descriptor in thread.descriptors:
        if descriptor.kind == "pipe" and descriptor.target not in inner_pipes:
            yield _End(descriptor.target)
        elif descriptor.kind == "socket" and descriptor.ends:
            is_own = len(thread.descriptors) == 1 and not PROCESS_MESSAGE.find(thread.frames)
            if is_own or is_zeromq_thread(thread):
                yield _End(descriptor.ends[1])
        elif descriptor.kind == "connection" or (descriptor.ends and is_zeromq_thread(thread)):
            for inode in procfs.socket_inodes(pid, [descriptor.number]):
                if other := sockets.other_end(pid, inode):
                    yield _End(f"socket:[{other.inode}]", other.has_accepted)


def _family(pid: int) -> list[int]:
    family = [pid]
    for member in family:
        for tid in procfs.numbered(f"/proc/{member}/task") if len(family) < _MOST_PROCESSES else ():
            family += map(int, procfs.read(f"/proc/{member}/task/{tid}/children").split())
    return family


def _read(pids: list[int]) -> _Reading:
    ticks = sum(stat.cpu_ticks for pid in pids if (stat := procfs.stat(pid)))
    counts = [procfs.fields(f"/proc/{pid}/io") for pid in pids]
    moved = sum(int(count.get(way, 0)) for count in counts for way in ("rchar", "wchar"))
    sleepers = {
        tid: int(procfs.fields(f"/proc/{pid}/task/{tid}/status").get("voluntary_ctxt_switches", 0))
        for pid in pids
        for tid in _threads_due(pid, "sleep")
    }
    seconds = ticks / os.sysconf("SC_CLK_TCK")
    return _Reading(time.monotonic(), seconds, moved, frozenset(pids), sleepers)


def _has_timers(pid: int) -> bool:
    """Whether an event loop of the process is set to wake soon.

    It may then be about to answer, or only be ticking.
    """
    return bool(_threads_due(pid, "epoll_wait"))


def _threads_due(pid: int, name: str) -> list[int]:
    """Return the threads that are in the system call `name` with a timeout that ends soon."""
    with contextlib.suppress(OSError), ProcessMemory(pid) as memory:
        tids = procfs.numbered(f"/proc/{pid}/task")[-_MOST_THREADS:]
        return [
            tid
            for tid in tids
            if (call := read_syscall(pid, tid, memory)) and call.name == name
            if call.wakes_in is not None and call.wakes_in <= SHORT_WAIT
        ]
    return []
