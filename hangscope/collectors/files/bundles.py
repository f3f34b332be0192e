"""Finding the bundles among files, and which of them make up the latest incident."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from hangscope import bundle
from hangscope.collectors.files.source import Source
from hangscope.model import Capture, Gap, Host

_SAME_INCIDENT = 600.0  # seconds between two hosts' parts; their clocks may differ too


@dataclass
class Found:
    name: str
    created: float
    files: dict[str, Source]  # by name within it

    @cached_property
    def folders(self) -> set[str]:
        return {name.partition("/")[0] for name in self.files if name.startswith("host-")}

    @cached_property
    def job(self) -> str:
        with contextlib.suppress(KeyError, ValueError, OSError, *bundle.DAMAGE):
            host = bundle.decode(self.files[f"{min(self.folders)}/{bundle.HOST}"].read(), Host)
            return host.incident.job if host.incident else ""
        return ""

    def load(self) -> Capture:
        return bundle.read({name: source.read for name, source in self.files.items()})


def split_off(sources: Sequence[Source]) -> tuple[list[Found], list[Source]]:
    """The bundles, and the files that are part of none."""
    found: dict[str, Found] = {}
    for source in sources:
        root, _, name = source.name.rpartition("/")
        if name == bundle.MANIFEST and (created := bundle.created(source.read, root)) is not None:
            found[root] = Found(root or ".", created, {})
    rest = []
    for source in sources:
        folder, _, name = source.name.rpartition("/")
        root, _, inner = folder.rpartition("/")
        if root in found and inner.startswith("host-"):
            found[root].files[f"{inner}/{name}"] = source
        elif not (folder in found and name in (bundle.MANIFEST, "report.txt", "report.json")):
            rest.append(source)
    return list(found.values()), rest


def latest_incident(found: Sequence[Found]) -> list[Found]:
    """The latest bundle, and the parts that other hosts saved of the same incident."""
    chosen: list[Found] = []
    folders: set[str] = set()
    for part in sorted(found, key=lambda part: -part.created):
        if chosen and (part.folders & folders or not _belongs(part, chosen[0])):
            continue
        chosen.append(part)
        folders |= part.folders
    return chosen


def _belongs(part: Found, latest: Found) -> bool:
    return latest.created - part.created < _SAME_INCIDENT and part.job == latest.job


def load_all(parts: Sequence[Found]) -> Capture:
    """Of parts that hold the same host, the later."""
    whole, folders = Capture(), set[str]()
    for part in sorted(parts, key=lambda part: -part.created):
        if part.folders & folders:
            problem = f"{part.name} is an earlier capture of the same host, left out"
            whole.gaps.append(Gap(problem, "pass it alone"))
            continue
        folders |= part.folders
        capture = part.load()
        whole.hosts += capture.hosts
        whole.processes += capture.processes
        whole.gaps += capture.gaps
    return whole
