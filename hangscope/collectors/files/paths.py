"""From the paths that a user names to one capture."""

from __future__ import annotations

import contextlib
import functools
import os
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

from hangscope.collectors.files import incidents
from hangscope.collectors.files.inventory import Inventory
from hangscope.collectors.files.merge import merge
from hangscope.collectors.files.reading import Reader
from hangscope.collectors.files.scrub import scrub
from hangscope.errors import HangscopeError
from hangscope.model.capture import Capture

HISTORY = 8


def read_paths(
    paths: Iterable[str | os.PathLike[str]],
    progress: Callable[[str], None] = lambda _: None,
    *,
    attempt: int | None = None,
    history: int = HISTORY,
) -> Capture:
    """Read the bundles, logs, dumps and cores at `paths` into one capture, with secrets masked.

    `-` is standard input. `history` is how many finished operations to keep of each group.
    """
    names = [os.fspath(path) for path in paths]
    with contextlib.ExitStack() as cleanup:

        @functools.cache
        def scratch() -> Path:
            return Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="hangscope-")))

        inventory = Inventory(scratch, progress)
        for name in names:
            inventory.add(name)
        if not inventory.bundles and not inventory.files:
            raise _nothing_in(names, inventory)
        progress("reading")
        reader = Reader(inventory, progress)
        dumps, cores = reader.dumps(history), reader.cores(scratch)
        logs, log_names = Capture(), list[str]()
        if attempt or inventory.files["text"] or inventory.files["py-spy JSON"]:
            from hangscope.collectors.files.log_files import read_logs  # slow to import

            logs, log_names = read_logs(reader, attempt)
        saved = incidents.load_chosen(inventory.bundles, logs, log_names)
    whole = merge([saved, dumps, cores, logs, Capture(gaps=inventory.gaps)])
    scrub(whole)
    return whole


def _nothing_in(names: list[str], inventory: Inventory) -> HangscopeError:
    if inventory.gaps:
        return HangscopeError(inventory.gaps[0].problem, inventory.gaps[0].remedy)
    return HangscopeError(
        f"there is no log, dump, core or bundle in {', '.join(names[:3]) or 'no path'}",
        "pass the job's output, its Flight Recorder dumps, or a folder that hangscope saved",
    )
