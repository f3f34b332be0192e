"""The Collectives tab, which shows which ranks have reached which operation."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from rich.cells import cell_len
from rich.text import Text

from hangscope.model.overview import GroupTable, Progress
from hangscope.report.marks import ENTRY_LEGEND, MARKS, counted, entry_text
from hangscope.report.styled import line, plain
from hangscope.tui import rows as make
from hangscope.tui.rows import PLACE, LazyRows, Row
from hangscope.tui.views.view import JobView, Shown
from hangscope.verdict.overview import Inspection

_TABLES, _ROWS = 3, 8  # shown until more are asked for
_WIDEST_CELL = 28
_HOW_TO_GET = [
    "While the job still runs: `hangscope attach PID` reads each rank's process groups.",
    "For its next run: set `TORCH_FR_BUFFER_SIZE=2000` and `TORCH_NCCL_DUMP_ON_TIMEOUT=1`, and "
    "pass the Flight Recorder's dumps beside these files.",
]


class Collectives(JobView):
    tab = "collectives"

    def __init__(self, inspection: Inspection, only: int | None = None) -> None:
        """`only` is the index of the one group to show."""
        super().__init__(inspection)
        count = len(inspection.overview.tables)
        self._indices = range(min(count, _TABLES)) if only is None else [only]
        self._is_whole = only is None
        self._offsets: dict[int, int] = {}  # how far each table's columns have been moved
        self._limit = _ROWS
        self.keys = [("←→", "earlier, later")] if count else []

    def shifted(self, step: int, row: Row | None) -> Collectives | None:
        if not self._indices:
            return None
        index = row.anchor[0] if row and isinstance(row.anchor, tuple) else self._indices[0]
        table = self.inspection.overview.tables[index]
        last = min(max(self._last(index) + step, 0), len(table.numbers) - 1)
        self._offsets[index] = last - _usual_last(table)
        return self

    def _last(self, index: int) -> int:
        return _usual_last(self.inspection.overview.tables[index]) + self._offsets.get(index, 0)

    def draw(self, width: int, shown: Shown) -> Sequence[Row]:
        tables = self.inspection.overview.tables
        if not tables:
            return _nothing(self.inspection, width)
        rows = [row for index in self._indices for row in self._table(index, width)]
        if self._is_whole and len(tables) > _TABLES:
            more = counted(len(tables) - _TABLES, "more group")
            calm = ", in which nobody waits" if tables[_TABLES].is_in_order else ""
            text = line((f"… {more}{calm}", "dim"))
            rows += [make.space(), make.item(text, Groups(self.inspection), "all groups")]
        return [*rows, make.space(), *make.note(ENTRY_LEGEND, width)]

    def _table(self, index: int, width: int) -> Iterator[Row]:
        table = self.inspection.overview.tables[index]
        yield from make.heading(
            table.name, width, ", ".join(filter(None, [table.who, table.backend]))
        )
        yield from make.note(table.verdict, width, _style(table))
        rows = table.rows[: self._limit]
        names = [
            make.mark(row.state) + line((row.who, f"bold {MARKS[row.state][1]}")) for row in rows
        ]
        name_width = max(name.cell_len for name in names) + 2
        columns = _columns(table, rows, self._last(index), width - name_width)

        def across(name: Text, cells: Sequence[Text]) -> Text:
            sized = (
                make.fitted(c, w - 2) + line("  ")
                for c, w in zip(cells, columns.values(), strict=True)
            )
            return make.fitted(name, name_width) + Text().join(sized)

        def styled(number: int, words: str, usual: str = "") -> Text:
            return line((words, "bold red" if number == table.disagreement else usual))

        if columns:
            earlier = line(("←".rjust(name_width - 2) * (min(columns) > table.numbers[0]), "dim"))
            heads = [styled(n, f"{'▼ ' * (n == table.disagreement)}#{n}", "dim") for n in columns]
            later = line(("→" * (max(columns) < table.numbers[-1]), "dim"))
            yield Row(across(earlier, heads) + later, "label")
        for place, (row, name) in enumerate(zip(rows, names, strict=True)):
            entries = {number: row.at(number) for number in columns}
            cells = [
                styled(n, entry_text(e), "" if e.progress == "pending" else "dim")
                for n, e in entries.items()
            ]
            text, handle = across(name, cells), (2, len(name))
            if not _is_in_it(row):
                text += line(("now: ", "dim")) + make.prose(row.activity)
            yield make.item(text, row.address, handle=handle, anchor=(index, place))
            inputs = [line("  ") + styled(n, e.inputs, "dim") for n, e in entries.items()]
            places = [line("  ", (str(row.locations.get(n, "")), PLACE)) for n in columns]
            for details in (inputs, places):
                if any(cell.plain.strip() for cell in details):
                    yield Row(across(Text(), details), "more")
        if hidden := len(table.rows) - len(rows):
            more = line((f"… {counted(hidden, 'more row')}", "dim"))
            yield make.item(more, self._show_more, "show more", anchor=(index, len(rows)))

    def _show_more(self) -> None:
        self._limit *= 4


class Groups(JobView):
    tab = "collectives"

    def draw(self, width: int, shown: Shown) -> Sequence[Row]:
        tables = self.inspection.overview.tables

        def row(index: int) -> Row:
            table = tables[index]
            text = line(
                (f"{table.name:16}", "bold"), f"  {table.who:22}  ", (table.verdict, _style(table))
            )
            return make.item(
                text, Collectives(self.inspection, index), handle=(0, len(plain(table.name)))
            )

        head = make.heading(counted(len(tables), "group"), width, "the troubled first")
        return LazyRows(head, len(tables), row)


def _nothing(inspection: Inspection, width: int) -> list[Row]:
    if inspection.job.is_post_mortem:
        why = "These files do not say which collectives the ranks had issued."
        return make.nothing_to_show("No collectives", why, _HOW_TO_GET, width)
    why = (
        "The job had no torch.distributed process group that could be read. JAX's collectives run "
        "inside compiled programs, and are not counted."
    )
    remedies = ["Press `2`: the stacks show which call each process is in."]
    remedies.append("A torch job has them once `init_process_group` has returned.")
    return make.nothing_to_show("No collectives", why, remedies, width)


def _is_in_it(row: Progress) -> bool:
    return any(entry.progress == "pending" for entry in row.entries.values())


def _style(table: GroupTable) -> str:
    return "bold red" if table.disagreement else "dim" if table.is_in_order else "bold"


def _usual_last(table: GroupTable) -> int:
    """Return the index of the last column to show at first.

    That is the disagreement, if there is one, since what follows it means little.
    """
    return table.numbers.index(table.disagreement) if table.disagreement else len(table.numbers) - 1


def _columns(table: GroupTable, rows: Sequence[Progress], last: int, room: int) -> dict[int, int]:
    """Return the columns' widths by operation number: as many as fit, up to index `last`."""
    columns: dict[int, int] = {}
    if elsewhere := [row.activity for row in rows if not _is_in_it(row)]:
        room -= min(max(map(cell_len, elsewhere)), _WIDEST_CELL) + len("now: ")
    for number in reversed(table.numbers[: last + 1]):
        texts = [f"▼ #{number}"]
        for row in rows:
            entry = row.at(number)
            texts += [entry_text(entry), f"  {entry.inputs}", f"  {row.locations.get(number, '')}"]
        size = min(max(cell_len(plain(text)) for text in texts), _WIDEST_CELL) + 2
        if columns and size > room:
            break
        columns, room = {number: size, **columns}, room - size
    return columns
