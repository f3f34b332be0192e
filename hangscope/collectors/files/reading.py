"""Reading the files of an inventory, on all CPU cores if there is much to read."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TypeVar

from hangscope.collectors.files import dumps
from hangscope.collectors.files.dump_file import read_dump
from hangscope.collectors.files.inventory import Inventory
from hangscope.collectors.files.source import Source, unreadable
from hangscope.collectors.files.workers import Failure, Task, run_all
from hangscope.model.capture import Capture, Gap, Host, Site

Result = TypeVar("Result")

# Unpickled, a dump is about ten times its size. A few bytes of a pickle can ask for any amount.
_DUMP_MEMORY, _DUMP_GROWTH = 1 << 30, 40


class Reader:
    def __init__(self, inventory: Inventory, progress: Callable[[str], None]) -> None:
        self.files, self.gaps, self._progress = inventory.files, inventory.gaps, progress

    def dumps(self, history: int) -> Capture:
        work = [
            (source, partial(read_dump, source, kind == "pickled dump", history))
            for kind in ("pickled dump", "JSON dump")
            for source in self.files[kind]
        ]
        tasks = [(s, Task(read, s.size, _DUMP_MEMORY + _DUMP_GROWTH * s.size)) for s, read in work]
        results = self.run(tasks, "dumps", "copy it again")
        return dumps.to_capture([(source.name, dump) for source, dump in results])

    def cores(self, scratch: Callable[[], Path]) -> Capture:
        if not self.files["core"]:
            return Capture()
        from hangscope.collectors.files.cores import read_core

        tasks = [(s, Task(partial(read_core, s, scratch()), s.size)) for s in self.files["core"]]
        remedy = "read it whole, on Linux, where the job's Python and libraries are at their paths"
        cores = [core for _, core in self.run(tasks, "cores", remedy)]
        sites: dict[str, dict[int, Site]] = {}
        for file, lines in (pair for core in cores for pair in core.hosts[0].sites.items()):
            sites.setdefault(file, {}).update(lines)
        return Capture([Host("", sites=sites)] * bool(cores), [core.processes[0] for core in cores])

    def run_here(
        self, tasks: Sequence[tuple[Source, Task[Result]]]
    ) -> Iterator[tuple[Source, Result]]:
        """Run the tasks in this process, and yield their results. An OSError becomes a gap."""
        for source, task in tasks:
            try:
                yield source, task.work()
            except OSError as error:
                self.gaps.append(unreadable(source.name, error))

    def run(
        self, tasks: Sequence[tuple[Source, Task[Result]]], what: str, remedy: str
    ) -> Iterator[tuple[Source, Result]]:
        """Run the tasks in worker processes, and yield their results. A failure becomes a gap."""
        total, done = sum(task.size for _, task in tasks), 0
        results = run_all([task for _, task in tasks])
        for (source, task), result in zip(tasks, results, strict=True):
            done += task.size
            self._progress(f"reading {what}: {done / total:.0%}")
            if isinstance(result, Failure):
                self.gaps.append(Gap(f"{source.name} could not be read ({result.reason})", remedy))
            else:
                yield source, result
