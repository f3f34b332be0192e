"""The map of all ranks by host."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from functools import lru_cache

from rich.cells import cell_len
from rich.text import Text

from hangscope.model.diagnosis import Address
from hangscope.model.overview import AlikeHosts, HostRow, RankMap, State
from hangscope.model.ranks import RankSet
from hangscope.report.marks import MARKS, counted, tally
from hangscope.report.styled import line, plain
from hangscope.tui import rows as make
from hangscope.tui.rows import LazyRows, Row, Spot
from hangscope.tui.views.view import JobView, Shown
from hangscope.verdict.overview import Inspection

_UNKNOWN = "unknown"
_LONGEST_NAME = 30
_MOST_ROWS = 4  # on the verdict
_GAP = "   "


def summary(inspection: Inspection, width: int) -> Iterator[Row]:
    """Yield the Verdict tab's map of ranks.

    It shows every host if they fit in a few rows; otherwise the odd ones, and a count of the rest.
    """
    ranks = inspection.overview.rank_map
    if not ranks.rows:
        return
    yield from _heading(ranks, width)
    if len(ranks.rows) <= _MOST_ROWS * 8 and (tiles := _Tiles(ranks, width)).count <= _MOST_ROWS:
        yield from map(tiles.row, range(tiles.count))
        return
    groups = ranks.alike[: _MOST_ROWS - 1] if len(ranks.alike) > _MOST_ROWS else ranks.alike
    names = [_name_of_all(group) for group in groups]
    name_width = min(max(cell_len(plain(name)) for name in names), _LONGEST_NAME)
    cell_width = max(len(group.rows[0].ranks) for group in groups)
    for name, group in zip(names, groups, strict=True):
        text, spots = _tile(name, group.rows[0], name_width, cell_width, 0)
        if len(group.rows) > 1:
            whole = Hosts(inspection, group.rows[0].ranks[0])
            spots = [Spot(0, min(len(plain(name)), name_width), whole, "all hosts")]
        yield Row(text + line("  ", (group.who, "dim")), "item", spots)
    if rest := ranks.alike[len(groups) :]:
        more = counted(sum(len(group.rows) for group in rest), "more host")
        yield make.item(line((f"… {more}", "dim")), Hosts(inspection), "all hosts")


class Hosts(JobView):
    tab = "verdict"
    keys = [("←→", "rank")]

    def __init__(self, inspection: Inspection, rank: int | None = None) -> None:
        """The cursor starts at the host whose first rank is `rank`."""
        super().__init__(inspection)
        self._rank = rank

    def draw(self, width: int, shown: Shown) -> Sequence[Row]:
        ranks = self.inspection.overview.rank_map
        tiles, head = _Tiles(ranks, width, with_ranks=True), _heading(ranks, width)
        if self.cursor is None:
            first = ranks.alike[0].rows[0].ranks[0] if self._rank is None else self._rank
            row, before = divmod(index := ranks.row_of(first), tiles.across)
            self.cursor = len(head) + row
            self.column = sum(len(host.ranks) for host in ranks.rows[index - before : index])
        return LazyRows(head, tiles.count, tiles.row)


class _Tiles:
    """Hosts side by side, as many as fit."""

    def __init__(self, ranks: RankMap, width: int, *, with_ranks: bool = False) -> None:
        self._hosts = ranks.rows
        self._names = min(ranks.longest_name, _LONGEST_NAME)
        if ranks.hosts and any(not group.hosts for group in ranks.alike):
            self._names = max(self._names, len(_UNKNOWN))
        self._cells = max(len(group.rows[0].ranks) for group in ranks.alike)
        is_roomy = len(ranks.rows) <= _MOST_ROWS
        self._pitch = 1 + is_roomy
        self._numbers = (
            2 * len(str(ranks.rows[-1].ranks[-1])) + 9
            if is_roomy or with_ranks or not ranks.hosts
            else 0
        )
        tile = self._names + 1 + self._cells * self._pitch + self._numbers + len(_GAP)
        self.across = max(1, (width + len(_GAP)) // tile)
        self.count = -(-len(self._hosts) // self.across)

    def row(self, index: int) -> Row:
        text, spots = Text(), []
        for host in self._hosts[index * self.across : (index + 1) * self.across]:
            name = (host.name or _UNKNOWN).rjust(self._names)  # nearer its own ranks
            tile, own = _tile(name, host, self._names, self._cells, len(text), self._pitch)
            if self._numbers:
                tile += make.fitted(line((f"  {_numbers(host.ranks)}", "dim")), self._numbers)
            text += tile + line(_GAP)
            spots += own
        text.rstrip()
        return Row(text, "item", spots)


def _numbers(ranks: Sequence[int]) -> str:
    is_run = len(ranks) > 1 and ranks[-1] - ranks[0] == len(ranks) - 1
    return f"ranks {ranks[0]}-{ranks[-1]}" if is_run else RankSet(ranks).phrase()


def _tile(
    name: str, host: HostRow, names: int, cells: int, start: int, pitch: int = 2
) -> tuple[Text, list[Spot]]:
    """Return a host's name and its ranks' signs, and a spot for each rank.

    `pitch` is how many columns each rank takes.
    """
    is_odd = host.worst in ("culprit", "ended", "unseen")
    label = line((name, MARKS[host.worst][1] if is_odd else ""))
    label = make.fitted(label, names) + line(" " * pitch) if names else Text()
    columns = itertools.count(start + len(label), pitch)
    spots = [
        Spot(column, column + 1, Address(rank), f"rank {rank}")
        for column, rank in zip(columns, host.ranks, strict=False)
    ]
    return label + _signs(host.states, cells, pitch), spots


@lru_cache(maxsize=256)
def _signs(states: tuple[State, ...], cells: int, pitch: int) -> Text:
    """Return the signs for a host's ranks. They are cached, since most hosts are alike."""
    signs = line(" " * (pitch - 1)).join(line(MARKS[state]) for state in states)
    return make.fitted(signs, (cells - 1) * pitch + 1)


def _name_of_all(group: AlikeHosts) -> str:
    if group.hosts > 1:
        return counted(group.hosts, "host")
    if len(group.rows) > 1 and not group.hosts:
        return counted(len(group.rows) * len(group.rows[0].ranks), "rank")
    return group.rows[0].name


def _heading(ranks: RankMap, width: int) -> list[Row]:
    title = counted(sum(ranks.counts.values()), "rank")
    title += f" on {counted(ranks.hosts, 'host')}" if ranks.hosts > 1 else ""
    legend = (
        make.mark(state) + line((tally(state, n), "dim")) for state, n in ranks.counts.items()
    )
    return make.heading(title, width, Text("  ").join(legend))
