"""A diagnosis for notebooks and scripts, with its evidence as data frames."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from hangscope.analyzers import alignment
from hangscope.collectors.files.paths import read_paths
from hangscope.errors import missing_package
from hangscope.report.json_report import to_json
from hangscope.verdict.examination import examine

if TYPE_CHECKING:
    import pandas

_THREAD_COLUMNS = {
    **{"rank": "Int64", "host": "string", "pid": "Int64", "role": "string", "thread": "string"},
    **{"activity": "string", "file": "string", "line": "Int64", "function": "string"},
    "stack": "object",
}
_COLLECTIVE_COLUMNS = {
    **{"rank": "Int64", "group": "string", "description": "string", "backend": "string"},
    **{"number": "Int64", "operation": "string", "done": "boolean", "peer": "Int64"},
    **{"sizes": "object", "dtypes": "object"},
}


class Analysis:
    """What `hangscope.analyze` returns. Its attributes are the keys of the JSON report."""

    def __init__(self, paths: Sequence[str | os.PathLike[str]], attempt: int | None) -> None:
        if attempt is not None and attempt < 1:
            raise ValueError(f"attempts are counted from 1, so there is no attempt {attempt}")
        self._paths, self._attempt = paths, attempt
        self._diagnosis, self._job, self._graph = examine(read_paths(paths, attempt=attempt))
        document = json.loads(self.to_json())
        self.status: str = document["status"]
        self.summary: str = document["summary"]
        self.findings: list[dict[str, Any]] = document["findings"]
        self.gaps: list[str] = document["gaps"]

    def to_json(self) -> str:
        return to_json(self._diagnosis)

    def __repr__(self) -> str:
        from hangscope.report.text_report import render

        return "\n".join(line.plain for line in render(self._diagnosis))

    def threads(self) -> pandas.DataFrame:
        """A row for each thread. `file` and `line` are the innermost of the user's own code."""
        rows = [
            (
                *(thread.rank, process.host or None, process.pid or None, process.role),
                *(thread.record.name, alignment.doing(thread, self._graph)),
                *((at.file, at.line, at.function) if (at := thread.location) else (None,) * 3),
                tuple((frame.file, frame.line, frame.function) for frame in thread.frames),
            )
            for process in self._job.capture.processes
            for thread in self._job.threads(process)
        ]
        return _frame(rows, _THREAD_COLUMNS)

    def collectives(self, history: int | None = None) -> pandas.DataFrame:
        """A row for each of each rank's latest operations, and for those that are unfinished.

        With `history` the files are read again, for that many operations of each group.
        """
        capture = self._job.capture
        if history is not None:
            capture = read_paths(self._paths, attempt=self._attempt, history=max(history, 1))
        rows = (
            (
                *(process.rank, group.name, group.description, group.backend),
                *(op.transfer or op.number, op.name, op.is_done),
                None if op.peer is None else group.global_rank(op.peer),
                *(op.sizes, op.dtypes),
            )
            for process in capture.processes
            for group in process.groups
            for op in group.operations
        )
        return _frame(rows, _COLLECTIVE_COLUMNS)


def _frame(rows: Iterable[tuple[object, ...]], columns: dict[str, str]) -> pandas.DataFrame:
    try:
        import pandas
    except ImportError:
        raise missing_package("pandas", "a data frame") from None
    return pandas.DataFrame(list(rows), columns=list(columns)).astype(columns)
