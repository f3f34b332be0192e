"""The incidents of one run, between which a reader can step."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from pathlib import Path

from hangscope import bundle
from hangscope.collectors.files.bundles import Found, latest_incident
from hangscope.collectors.files.source import Source


def incidents(folders: Iterable[Path]) -> list[list[Path]]:
    """The bundles among `folders`, by incident, the oldest first. Each host may save its own."""
    left = [found for folder in folders if (found := _found(folder))]
    series = []
    while left:
        parts = {part.name for part in latest_incident(left)}
        series.append(sorted(map(Path, parts)))
        left = [found for found in left if found.name not in parts]
    return series[::-1]


def _found(folder: Path) -> Found | None:
    created = bundle.created((folder / bundle.MANIFEST).read_bytes, str(folder))
    if created is None:
        return None
    found = Found(str(folder), created, {})
    with contextlib.suppress(OSError):
        for path in folder.glob(f"host-*/{bundle.HOST}"):
            name = f"{path.parent.name}/{path.name}"
            found.files[name] = Source(name, str(path), path.stat().st_size)
    return found
