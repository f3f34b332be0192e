"""Finding the bundles among files."""

from __future__ import annotations

import contextlib
import datetime
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from hangscope.collectors.files.saved_jobs import Share
from hangscope.collectors.files.source import Source
from hangscope.model import bundle
from hangscope.model.capture import Capture, Host, Process


@dataclass(eq=False)
class Found:
    """A bundle found among the files. Little but its manifest is read until it is needed."""

    name: str
    manifest: bundle.Manifest | None  # None where that is missing or damaged
    files: dict[str, Source] = field(default_factory=dict)  # by name within it
    argument: str = ""  # the path under which it was found
    is_named: bool = False  # whether that path is the bundle itself, not a folder of several

    @cached_property
    def created(self) -> float:
        if self.manifest:
            return self.manifest.created
        with contextlib.suppress(ValueError):
            return datetime.datetime.fromisoformat(self.first_host.captured_at).timestamp()
        return max((source.modified for source in self.files.values()), default=0.0)

    @cached_property
    def _first(self) -> tuple[Host, list[Process]]:
        """The first host on which any process was captured, and its processes."""
        hosts = bundle.read_each_host(self._contents)
        return next(((host, own) for host, own in hosts if host.pids or own), (Host(""), []))

    @property
    def first_host(self) -> Host:
        return self._first[0]

    @cached_property
    def environment(self) -> dict[str, str]:
        """The environment of the first host's first process that runs under Slurm, if any does."""
        environments = (process.environment for process in self._first[1])
        return next((own for own in environments if "SLURM_JOB_ID" in own), {})

    @property
    def allocation(self) -> str:
        return self.environment.get("SLURM_JOB_ID", "")

    @cached_property
    def share(self) -> Share:
        capture = self.load()
        return Share.of(capture.hosts, capture.processes)

    @property
    def has_own_records(self) -> bool:
        """Whether its files record any process, which marks a bundle that lacks its manifest."""
        return bool(self.first_host.pids or self._first[1])

    @property
    def _contents(self) -> bundle.Files:
        return {name: source.read for name, source in self.files.items()}

    def load(self) -> Capture:
        return bundle.read(self._contents)


def split_off(sources: Sequence[Source]) -> tuple[list[Found], list[Source]]:
    """Return the bundles among `sources`, and the files that belong to no bundle."""
    by_root: dict[str, dict[str, Source]] = defaultdict(dict)
    for source in sources:
        folder, _, name = source.name.rpartition("/")
        root, _, inner = folder.rpartition("/")
        if inner.startswith("host-") and not bundle.is_own(name):
            by_root[root][f"{inner}/{name}"] = source
        elif bundle.is_own(name) or name in ("report.txt", "report.json"):
            by_root[folder][name] = source
    found = []
    for root, files in by_root.items():
        stored = files.get(bundle.MANIFEST)
        manifest = bundle.read_manifest(stored.read, root) if stored else None
        if (candidate := Found(root or ".", manifest, files)).manifest or candidate.has_own_records:
            found.append(candidate)
    taken = {id(source) for candidate in found for source in candidate.files.values()}
    return found, [source for source in sources if id(source) not in taken]
