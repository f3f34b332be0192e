"""Who keeps a process from its TPU. libtpu locks one file, and opens one device for each chip."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Mapping
from functools import partial

from hangscope.log_patterns import recognise
from hangscope.memory.reader import UNEXPECTED
from hangscope.model.capture import FileLock
from hangscope.plugins.jax.facts import ACCELERATOR, Accelerator, update_accelerator
from hangscope.plugins.plugin import Readers
from hangscope.plugins.sample import LiveProcess
from hangscope.plugins.tpu.facts import TPU_LOCK_FILE, starts_tpu, tpu_chips
from hangscope.system import procfs
from hangscope.system.deadline import call_within

_CHIP = re.compile(r"/dev/(?:accel|vfio/)(\d+)")  # vfio since v5
_DEADLINE = 1.5


def note_holder(process: LiveProcess) -> None:
    """Note who holds the TPU, where the process is starting it or was refused it."""
    is_starting = any(starts_tpu(thread.frames, process.environment) for thread in process.threads)
    if is_starting and process.interpreter:  # torch_xla sets the slice's variables just before
        with contextlib.suppress(*UNEXPECTED):
            process.environment = process.interpreter.environment() or process.environment
    errors = [process.exception_message, *process.fact(ACCELERATOR, Accelerator()).backend_errors]
    holder = None
    if is_starting or any(map(_says_tpu_is_held, filter(None, errors))):
        holder = call_within(_DEADLINE, partial(find_tpu_holder, process.pid, process.environment))
    update_accelerator(process, tpu_holder=holder)


def _says_tpu_is_held(error: str) -> bool:
    from hangscope.plugins.tpu.logs import PATTERNS  # which brings in the whole engine

    return any(kind in ("tpu held", "tpu lock") for kind, _ in recognise(error, PATTERNS))


def find_tpu_holder(pid: int, variables: Mapping[str, str]) -> FileLock | None:
    """Return another process's hold on the TPU, or a stale lock file, or None.

    This can block on a dead mount, so call it with a deadline.
    """
    chips, lock = tpu_chips(variables), _identity(f"/proc/{pid}/root{TPU_LOCK_FILE}")
    lockers = _lockers(lock) if lock else []
    own = _open_chips(pid)
    # A process that is confined to some chips takes no lock, and shares the host with others.
    if not chips and pid not in lockers and lockers:
        return _held(TPU_LOCK_FILE, lockers[0])
    for other in procfs.numbered("/proc"):
        for number, path in _open_chips(other).items() if other != pid else ():
            is_wanted = number not in own and (not chips or number in chips)
            if is_wanted and _is_same_chip(path, pid, other):
                return _held(path, other)
    return FileLock(TPU_LOCK_FILE, is_stale=True) if lock and not (lockers or chips) else None


def _is_same_chip(path: str, pid: int, other: int) -> bool:
    """Return whether `path` is the same device for both processes.

    Containers that share a host each have their own /dev, with only their own chips.
    """
    ours, theirs = (_identity(f"/proc/{process}/root{path}") for process in (pid, other))
    if ours is None or theirs is None:
        return False
    return ours.st_rdev == theirs.st_rdev != 0 or os.path.samestat(ours, theirs)


def _held(path: str, pid: int) -> FileLock:
    status = procfs.stat(pid)
    if status is None:  # in another container, or hidden from us
        return FileLock(path)
    return FileLock(path, pid, status.name, is_holder_running=status.state == "R")


def _identity(path: str) -> os.stat_result | None:
    try:
        return os.stat(path)
    except OSError:
        return None


def _open_chips(pid: int) -> dict[str, str]:
    paths = (procfs.link(f"/proc/{pid}/fd/{n}") for n in procfs.numbered(f"/proc/{pid}/fd"))
    return {match[1]: match[0] for path in paths if (match := _CHIP.fullmatch(path))}


def _lockers(file: os.stat_result) -> list[int]:
    """Return the pids that have `file` locked, from /proc/locks.

    That table names other users' processes too, whose descriptors are closed to us.
    """
    device = f"{os.major(file.st_dev):02x}:{os.minor(file.st_dev):02x}"
    pattern = rf"^\d+: \w+ +\w+ +\w+ +(-?\d+) (\w+:\w+):{file.st_ino} "
    held = re.findall(pattern, procfs.read("/proc/locks"), re.MULTILINE)
    # On btrfs and overlayfs, `stat` gives another device than this table does.
    return [int(pid) for pid, where in held if where == device or _has_lock_open(int(pid), file)]


def _has_lock_open(pid: int, file: os.stat_result) -> bool:
    links = (f"/proc/{pid}/fd/{number}" for number in procfs.numbered(f"/proc/{pid}/fd"))
    found = (_identity(link) for link in links if procfs.link(link) == TPU_LOCK_FILE)
    return any(other and os.path.samestat(other, file) for other in found)


READERS = Readers(after_stacks=[note_holder])
