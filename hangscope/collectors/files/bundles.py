"""Finding the bundles among files."""

from __future__ import annotations

import contextlib
import datetime
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from hangscope.collectors.files.saved_jobs import Share, Who
from hangscope.collectors.files.source import Source
from hangscope.model import bundle, codec
from hangscope.model.capture import Capture, Host, Process


@dataclass(eq=False)
class Found:
    """Little more than its manifest is read until it is asked for."""

    name: str
    manifest: bundle.Manifest | None  # None where that is missing or damaged
    files: dict[str, Source] = field(default_factory=dict)  # by name within it
    argument: str = ""  # the path under which it was found
    is_named: bool = False  # that path is this bundle, and no folder of several

    @cached_property
    def created(self) -> float:
        if self.manifest:
            return self.manifest.created
        with contextlib.suppress(ValueError):
            return datetime.datetime.fromisoformat(self.first_host.captured_at).timestamp()
        return max((source.modified for source in self.files.values()), default=0.0)

    @cached_property
    def first_host(self) -> Host:
        return next(self._records(Host, are_hosts=True), Host(""))

    @cached_property
    def first_process(self) -> Who:
        """The first that is known to run under a scheduler, among the first few."""
        few = [who for who, _ in zip(self._records(Who, are_hosts=False), range(8), strict=False)]
        return next((who for who in few if "SLURM_JOB_ID" in who.environment), Who())

    @property
    def allocation(self) -> str:
        return self.first_process.environment.get("SLURM_JOB_ID", "")

    @cached_property
    def share(self) -> Share:
        hosts = [*self._records(Host, are_hosts=True)]
        return Share.of(hosts, [*self._records(Who, are_hosts=False)])

    @property
    def has_own_records(self) -> bool:
        """For want of a manifest, whether its files are hangscope's."""
        return bool(self.first_host.pids or next(self._records(Process, are_hosts=False), None))

    def _records(self, kind: type[codec.Stored], *, are_hosts: bool) -> Iterator[codec.Stored]:
        for name, source in self.files.items():
            if bundle.is_record(name) and name.endswith(bundle.HOST) == are_hosts:
                with contextlib.suppress(OSError, *codec.DAMAGE):
                    yield codec.decode(source.read(), kind)

    def load(self) -> Capture:
        return bundle.read({name: source.read for name, source in self.files.items()})


def split_off(sources: Sequence[Source]) -> tuple[list[Found], list[Source]]:
    """The bundles, and the files that are part of none."""
    by_root: dict[str, dict[str, Source]] = defaultdict(dict)
    for source in sources:
        folder, _, name = source.name.rpartition("/")
        root, _, inner = folder.rpartition("/")
        if inner.startswith("host-"):
            by_root[root][f"{inner}/{name}"] = source
        elif name in (bundle.MANIFEST, "report.txt", "report.json"):
            by_root[folder][name] = source
    found = []
    for root, files in by_root.items():
        stored = files.get(bundle.MANIFEST)
        manifest = bundle.read_manifest(stored.read, root) if stored else None
        if (candidate := Found(root or ".", manifest, files)).manifest or candidate.has_own_records:
            found.append(candidate)
    taken = {id(source) for candidate in found for source in candidate.files.values()}
    return found, [source for source in sources if id(source) not in taken]
