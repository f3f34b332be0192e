"""Sorting the files behind some paths by what they are."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

from hangscope.collectors.files import bundles
from hangscope.collectors.files.kinds import HEAD, PACKED, Kind, kind_of
from hangscope.collectors.files.source import Source, unreadable
from hangscope.collectors.files.unpacker import DEEPEST_ARCHIVE, Unpacker
from hangscope.model.capture import Gap

# Beside a job's logs lie its code and its data, and these may quote any message.
_NO_LOGS = (".py", ".pyi", ".sh", ".md", ".rst", ".yaml", ".yml", ".toml", ".cpp", ".h", ".csv")


class Inventory:
    def __init__(self, scratch: Callable[[], Path], progress: Callable[[str], None]) -> None:
        self.gaps: list[Gap] = []
        self.bundles: list[bundles.Found] = []
        self.files: dict[Kind, list[Source]] = defaultdict(list)
        self._unpacker = Unpacker(scratch, self.gaps)
        self._progress = progress
        self._seen: set[tuple[str, int]] = set()

    def add(self, path: str) -> None:
        sources = self._unpacker.open(path)
        found = self._sort(sources, 0, path == "-" or not Path(path).is_dir())
        for bundle in found:
            is_itself = bundle.name == Path(path).as_posix() or not Path(path).is_dir()
            bundle.argument, bundle.is_named = path, is_itself and len(found) == 1
        self.bundles += found

    def _sort(self, sources: Sequence[Source], depth: int, is_named: bool) -> list[bundles.Found]:
        found, rest = bundles.split_off(sources)
        dump_prefixes = set()
        strays = []
        for source in rest:
            if (source.path, source.start) in self._seen and source.size:
                continue
            self._seen.add((source.path, source.start))
            try:
                kind = kind_of(head := source.read(0, HEAD))
            except OSError as error:
                self.gaps.append(unreadable(source.name, error))
                continue
            if kind in PACKED and depth >= DEEPEST_ARCHIVE:
                problem = (
                    f"{source.name} lies over {DEEPEST_ARCHIVE} archives deep, and was not read"
                )
                self.gaps.append(Gap(problem, "unpack it yourself"))
            elif kind in PACKED:
                self._progress(f"unpacking {source.name}")
                found += self._sort(self._unpacker.unpack(source, kind), depth + 1, False)
            elif kind == "other" or head in (b"", b"\x80"):
                strays.append(source)
            elif kind in ("pickled dump", "core"):
                self.files[kind].append(source)
            elif is_named or not source.name.endswith(_NO_LOGS):
                self.files[kind].append(self._unpacker.as_utf8(source))
            if "dump" in kind:
                dump_prefixes.add(source.name.rstrip("0123456789"))
        for source in strays:
            if is_named or source.name.rstrip("0123456789") in dump_prefixes:
                what = "is no log, dump, core or bundle" if source.size else "is empty"
                self.gaps.append(Gap(f"{source.name} {what}", "copy it again, or leave it out"))
        return found
