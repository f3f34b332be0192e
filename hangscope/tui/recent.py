"""Finding the bundles that lie about, for `hangscope view` without a path."""

from __future__ import annotations

import contextlib
import os
import re
import tempfile
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_BUNDLE = re.compile(r"(hangscope|incident)-\d{8}-\d{6}")
_MOST = 30
# A home folder on a network mount must not make this slow.
_DEEPEST, _MOST_FOLDERS, _MOST_ENTRIES = 3, 400, 2000


class Saved(NamedTuple):
    at: float
    path: Path


def recent_captures() -> list[Saved]:
    """Return recent bundles, the latest first.

    They are looked for under this folder, and where a bundle goes that could not be saved there.
    """
    spares = [
        path for path in Path(tempfile.gettempdir()).glob("hangscope-[0-9]*") if _is_own(path)
    ]
    found = {saved.path.resolve(): saved for saved in _search([Path(), *spares])}
    return sorted(found.values(), reverse=True)[:_MOST]


def _is_own(path: Path) -> bool:
    with contextlib.suppress(OSError):
        return not hasattr(os, "getuid") or path.stat().st_uid == os.getuid()
    return False


def _search(roots: list[Path]) -> Iterator[Saved]:
    waiting = deque((root, 1) for root in roots)
    for _ in range(_MOST_FOLDERS):
        if not waiting:
            return
        folder, depth = waiting.popleft()
        for path in _subfolders(folder):
            if _BUNDLE.match(path.name):
                with contextlib.suppress(OSError):
                    if os.listdir(path):  # another user's is closed to us
                        yield Saved(path.stat().st_mtime, path)
            elif path.name.startswith("hangscope"):
                waiting.appendleft((path, depth + 1))
            elif depth < _DEEPEST and not path.name.startswith("."):
                waiting.append((path, depth + 1))


def _subfolders(folder: Path) -> Iterator[Path]:
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        for entry, _ in zip(entries, range(_MOST_ENTRIES), strict=False):
            if entry.is_dir(follow_symlinks=False):
                yield folder / entry.name
