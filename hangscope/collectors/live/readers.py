"""Running the plug-ins' readers on one process, so that a reader's error becomes a gap."""

from __future__ import annotations

import contextlib
from functools import cache
from typing import Literal

from hangscope.memory.objects import Interpreter
from hangscope.memory.reader import Unreadable
from hangscope.model.capture import Gap
from hangscope.plugins.loading import Entry, gap_for, installed, resolve
from hangscope.plugins.plugin import Plugin, Readers

Hook = Literal["before_stacks", "threads", "after_stacks"]


class PluginReaders:
    """The readers of the plug-ins whose libraries one process has."""

    def __init__(self) -> None:
        self.gaps: dict[Entry, Gap] = {}  # of the latest sample
        self._detected: set[Entry] = set()
        self._chosen: list[Entry] = []

    def choose(self, python: Interpreter | None) -> None:
        """Begin a sample by choosing the plug-ins whose libraries the process has imported.

        If its modules cannot be read, it may have any library, so all are chosen.
        """
        self.gaps = {}
        candidates = {entry: p for entry, p in installed().plugins.items() if p.readers}
        self._chosen = list(candidates)
        if python:
            with contextlib.suppress(Unreadable):
                self._detected |= {
                    entry
                    for entry, plugin in candidates.items()
                    if entry not in self._detected and _has_library(python, plugin)
                }
                self._chosen = [entry for entry in candidates if entry in self._detected]

    def run(self, hook: Hook, *arguments: object) -> None:
        for entry in self._chosen:
            if isinstance(readers := _readers_of(entry), Gap):
                self.gaps[entry] = readers
                continue
            for read in getattr(readers, hook):
                try:
                    # The process is not paused, so a frame may be freed as it is read.
                    with contextlib.suppress(Unreadable, *readers.ignored_errors):
                        read(*arguments)
                except Exception as error:
                    self.gaps.setdefault(entry, gap_for(entry, "in a reader", error))


def _has_library(python: Interpreter, plugin: Plugin) -> bool:
    return not plugin.modules or any(map(python.module, plugin.modules))


@cache
def _readers_of(entry: Entry) -> Readers | Gap:
    try:
        readers = resolve(installed().plugins[entry].readers or Readers(), Readers)
        hooks = (*readers.before_stacks, *readers.threads, *readers.after_stacks)
        if not all(map(callable, hooks)):
            raise TypeError("each reader must be a function")
        return readers
    except Exception as error:
        return gap_for(entry, "to load", error)
