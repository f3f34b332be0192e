"""Where the supervisor listens: a Unix socket in a folder that only its owner can enter."""

from __future__ import annotations

import contextlib
import errno
import glob
import os
import shutil
import socket
import time
from collections.abc import Iterator

from hangscope.system.folders import private_folders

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


def socket_folders(name: str) -> Iterator[str]:
    """Yield private folders that can hold a socket, making each as it is asked for."""
    for folder in private_folders(name):
        _remove_abandoned(os.path.dirname(folder))
        if len(socket_path(folder)) < _LONGEST_PATH:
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
