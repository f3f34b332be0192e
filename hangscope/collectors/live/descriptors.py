"""What a process's file descriptors lead to."""

from __future__ import annotations

import re

from hangscope.collectors.live.sock_diag import Traffic
from hangscope.collectors.live.sockets import Sockets
from hangscope.model.capture import Descriptor
from hangscope.system import procfs

_TERMINAL = re.compile(r"/dev/(pts/\d+|tty\d*|console)")
_ACCESS = {0: "r", 1: "w", 2: "rw"}


def describe(
    pid: int, number: int, sockets: Sockets, traffic: dict[int, Traffic], unix_peers: dict[int, int]
) -> Descriptor:
    """Return what a file descriptor leads to.

    Only /proc is read, since a `stat` of a file on a dead mount would hang.
    """
    target = procfs.link(f"/proc/{pid}/fd/{number}")
    if target.startswith("pipe:["):
        return Descriptor(number, "pipe", target)
    if not target.startswith("socket:["):
        kind = (
            "terminal" if _TERMINAL.fullmatch(target) else "file" if target[:1] == "/" else "other"
        )
        return Descriptor(number, kind, target)  # type: ignore[arg-type]
    inode = int(target[8:-1])
    if inode in sockets.listeners:
        return Descriptor(number, "listener", sockets.listeners[inode])
    if (connection := sockets.connections.get(inode)) is None:
        other = unix_peers.get(inode)
        return Descriptor(
            number, "socket", target, ends=(target, f"socket:[{other}]") if other else None
        )
    own, peer, is_connecting = connection
    is_accepted = sockets.has_accepted(inode)
    silent_for = traffic[inode].silent_for if inode in traffic and not is_connecting else None
    is_unanswered = inode in traffic and traffic[inode].was_last_received
    side = "client" if is_accepted else "connection"
    return Descriptor(number, side, peer, silent_for, (own, peer), is_unanswered)  # type: ignore[arg-type]


def pipe_ends(pid: int) -> dict[int, tuple[str, str]]:
    """Return the pipe and the end (`r`, `w` or `rw`) of each descriptor that is a pipe."""
    ends = {}
    for number in procfs.numbered(f"/proc/{pid}/fd"):
        if (target := procfs.link(f"/proc/{pid}/fd/{number}")).startswith("pipe:["):
            flags = int(procfs.fields(f"/proc/{pid}/fdinfo/{number}").get("flags", "0"), 8)
            ends[number] = target, _ACCESS.get(flags & 3, "")
    return ends


def has_attended_terminal(pid: int) -> bool:
    """Whether the process is in the foreground of a terminal that is its stdin and stdout."""
    stat = procfs.stat(pid)
    output, source = (procfs.link(f"/proc/{pid}/fd/{number}") for number in (1, 0))
    return bool(stat and stat.is_foreground and output == source and _TERMINAL.fullmatch(output))
