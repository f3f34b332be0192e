"""Finding and importing the installed plug-ins, and turning their errors into gaps."""

from __future__ import annotations

import contextlib
import os
import pkgutil
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from hangscope import isolation
from hangscope.errors import HangscopeError
from hangscope.model.capture import Gap
from hangscope.model.facts import FactKind
from hangscope.plugins.plugin import Plugin

GROUP = "hangscope.plugins"
_SECTION = re.compile(rf"^\[{re.escape(GROUP)}\](.*?)(?:^\[|\Z)", re.MULTILINE | re.DOTALL)
_ENTRY = re.compile(r"^([\w.-]+) *= *([\w.:]+)", re.MULTILINE)
_LONGEST_ERROR = 200

Part = TypeVar("Part")


class Entry(NamedTuple):
    """A plug-in as its package declares it, before it is imported."""

    name: str
    target: str  # "module:NAME"
    version: str  # of its package

    @property
    def is_built_in(self) -> bool:
        return self.target.startswith(f"{GROUP}.")

    def __str__(self) -> str:
        return f"{self.name} {self.version}"


class Installed(NamedTuple):
    plugins: dict[Entry, Plugin]
    fact_kinds: dict[str, FactKind[Any]]  # by name
    gaps: list[Gap]  # for those that could not be imported


@cache
def entries() -> list[Entry]:
    """List the plug-ins that are installed beside hangscope, the built-in ones first."""
    found: dict[tuple[str, str], Entry] = {}
    for folder in isolation.installation_folders():
        for entry in _entries_in(Path(folder)):
            found.setdefault((entry.name, entry.target), entry)
    if not any(entry.is_built_in for entry in found.values()):
        raise HangscopeError(
            "hangscope's built-in plug-ins were not found, as its package metadata lacks them",
            "install hangscope again with pip; in a checkout, run `pip install --editable .`",
        )
    return sorted(found.values(), key=lambda entry: (not entry.is_built_in, entry))


def _entries_in(folder: Path) -> Iterator[Entry]:
    """Read the entry points directly: importlib.metadata would add a tenth to each start."""
    files: list[Path] = []
    with contextlib.suppress(OSError):
        files = sorted(folder.glob("*-info/entry_points.txt"))
    for file in files:
        with contextlib.suppress(OSError):
            section = _SECTION.search(file.read_text("utf-8", "replace"))
            version = file.parent.stem.partition("-")[2]  # of NAME-VERSION.dist-info
            for name, target in _ENTRY.findall(section[1] if section else ""):
                yield Entry(name, target, version)


@cache
def installed() -> Installed:
    """Import each plug-in's declaration. Raise HangscopeError if there are no built-in ones."""
    found = Installed({}, {}, [])
    for entry in entries():
        try:
            plugin = resolve(entry.target, Plugin)
            if isinstance(plugin.modules, str):
                raise TypeError("`modules` takes a list of names")
            kinds = {kind.name: kind for kind in plugin.facts}
            if plugin.name in (other.name for other in found.plugins.values()):
                raise ValueError(f"another plug-in is also called {plugin.name}")
            if taken := sorted(kinds.keys() & found.fact_kinds.keys()):
                raise ValueError(f"another plug-in also has a fact called {taken[0]}")
        except Exception as error:
            found.gaps.append(gap_for(entry, "to load", error))
        else:
            found.plugins[entry] = plugin
            found.fact_kinds.update(kinds)
    return found


def third_party_readers() -> list[Entry]:
    """List the third-party plug-ins that have readers, and so are needed on each host of a job."""
    plugins = installed().plugins
    return [entry for entry in plugins if plugins[entry].readers and not entry.is_built_in]


def resolve(part: Part | str, kind: type[Part]) -> Part:
    """Import what is given as "module:NAME", and check its type."""
    value = pkgutil.resolve_name(part) if isinstance(part, str) else part
    if not isinstance(value, kind):
        raise TypeError(f"expected {kind.__name__}, and got {type(value).__name__}")
    return value


def gap_for(entry: Entry, where: str, error: Exception) -> Gap:
    """Describe a plug-in's error. With HANGSCOPE_DEBUG set, raise that of a built-in one."""
    if entry.is_built_in and os.environ.get("HANGSCOPE_DEBUG"):
        raise error
    message = str(error).strip().partition("\n")[0]
    if len(message) > _LONGEST_ERROR:  # at a space, since half of a secret would not be masked
        message = message[:_LONGEST_ERROR].rpartition(" ")[0]
    cause = ": ".join(filter(None, (type(error).__name__, message)))
    remedy = (
        "please report this, with the traceback that HANGSCOPE_DEBUG=1 shows"
        if entry.is_built_in
        else "update or uninstall that plug-in"
    )
    return Gap(f"the plug-in {entry.name} failed {where} ({cause})", remedy)
