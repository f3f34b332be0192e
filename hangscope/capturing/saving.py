"""Saving a capture, though its folder may be full, closed, or on the mount that hangs the job."""

from __future__ import annotations

import errno
import os
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from hangscope.model import bundle
from hangscope.model.capture import Capture, Gap
from hangscope.system.deadline import in_folder

FOLDER_SECONDS = 10.0  # after which a folder is taken to hang
_SECONDS_PER_PROCESS = 0.02


def save_somewhere(
    capture: Capture, parent: Path, save: Callable[[Capture, Path], Path] = bundle.save
) -> Path | None:
    """Save a capture under `parent`, or else in a temporary folder, and return the bundle's path.

    Each failure adds a gap to the capture. Return None if both fail.
    """

    def save_in(folder: Path | None) -> Path:
        return save(capture, folder or Path(tempfile.gettempdir(), f"hangscope-{os.getpid()}"))

    seconds = FOLDER_SECONDS + _SECONDS_PER_PROCESS * len(capture.processes)
    for folder in (parent, None):
        try:
            return in_folder(folder, seconds, partial(save_in, folder))
        except OSError as error:
            problem = f"the bundle could not be saved in {folder or 'a temporary folder'}"
            capture.gaps.append(Gap(f"{problem} ({error.strerror})", remedy_for(error)))
    return None


def remedy_for(error: OSError) -> str:
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return "free some space, or pass another folder to --out"
    return "pass a folder that you can write in to --out"
