"""Where the supervisor listens: a Unix socket in a folder that only its owner can enter."""

from __future__ import annotations

import contextlib
import errno
import glob
import os
import shutil
import socket
import stat
import time
from collections.abc import Iterator

_LONGEST_PATH = 100  # of a Unix socket
_BACKLOG = 4096
_ABANDONED_SECONDS = 60


def _remove_abandoned(parent: str) -> None:
    """Remove the folders that killed supervisors have left under `parent`."""
    for path in glob.glob(os.path.join(parent, f"hangscope-{os.geteuid()}-*", "socket")):
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as probe:
            probe.setblocking(False)
            is_old = time.time() - os.lstat(path).st_mtime > _ABANDONED_SECONDS
            if is_old and probe.connect_ex(path) == errno.ECONNREFUSED:
                shutil.rmtree(os.path.dirname(path))


def private_folders(name: str) -> Iterator[str]:
    """Yield folders that only this user can enter, making each as it is asked for.

    The one in memory comes first, since a disk can be full.
    """
    for parent in ("/dev/shm", "/tmp", os.environ.get("TMPDIR", "/var/tmp")):
        _remove_abandoned(parent)
        folder = os.path.join(parent, f"hangscope-{os.geteuid()}-{name}")
        with contextlib.suppress(OSError):
            with contextlib.suppress(FileExistsError):
                os.mkdir(folder, 0o700)
            status = os.lstat(folder)
            is_ours = stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid()
            if is_ours and not status.st_mode & 0o077 and len(socket_path(folder)) < _LONGEST_PATH:
                yield folder


def socket_path(folder: str) -> str:
    return os.path.join(folder, "socket")


def listen(folder: str) -> socket.socket:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(socket_path(folder))
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM)
    try:
        listener.bind(socket_path(folder))
        os.chmod(socket_path(folder), 0o600)
        listener.listen(_BACKLOG)
    except OSError:
        listener.close()
        raise
    return listener
