"""The widget that shows a view's rows, with a cursor. It draws only the rows that are on screen."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence

from rich.cells import cell_len
from rich.text import Text
from textual import events
from textual.binding import Binding, BindingType
from textual.geometry import Size
from textual.message import Message
from textual.scroll_view import ScrollView
from textual.strip import Strip

from hangscope.report.styled import line
from hangscope.tui.rows import KEY, Row, Spot, fitted
from hangscope.tui.views.view import Shown, View

_GUTTER, _MARGIN = 2, 2  # columns for the cursor, and for the scroll bar
_WIDEST = 140
_CONTEXT = 2  # rows kept in sight beyond the cursor


def in_order(*keys: tuple[str, str]) -> list[BindingType]:
    """Return priority bindings for pairs of keys and actions.

    Only with priority does a key act before the next is routed, as typing ahead needs.
    """
    return [Binding(key, action, priority=True) for key, action in keys]


class Page(ScrollView, can_focus=True, inherit_bindings=False):
    DEFAULT_CSS = """
    Page {
        overflow-x: hidden;
        scrollbar-size-vertical: 1;
        scrollbar-background: ansi_default;
        scrollbar-background-hover: ansi_default;
        scrollbar-background-active: ansi_default;
        scrollbar-color: ansi_bright_black;
        scrollbar-color-hover: ansi_cyan;
        scrollbar-color-active: ansi_cyan;
    }
    """
    BINDINGS = in_order(
        ("down,j", "move(1)"),
        ("up,k", "move(-1)"),
        ("right,l", "shift(1)"),
        ("left,h", "shift(-1)"),
        ("pagedown,space,ctrl+d", "turn(1)"),
        ("pageup,ctrl+u", "turn(-1)"),
        ("end,G", "end(1)"),
        ("home,g", "end(-1)"),
        ("enter", "choose"),
    )

    class Moved(Message):
        """The cursor or the view has changed."""

    def __init__(self, view: View, choose: Callable[[object], Awaitable[None]]) -> None:
        super().__init__()
        self._choose = choose
        self.view, self.shown, self.sought = view, Shown(), ""
        self.rows: Sequence[Row] = []
        self._marked = range(0)  # the rows that the cursor covers

    @property
    def row(self) -> Row | None:
        cursor = self.view.cursor
        return self.rows[cursor] if cursor is not None and cursor < len(self.rows) else None

    @property
    def spot(self) -> Spot | None:
        spots = row.spots if (row := self.row) else ()
        return spots[min(self.view.column, len(spots) - 1)] if spots else None

    @property
    def _width(self) -> int:
        return max(20, min(self.size.width, _WIDEST) - _GUTTER - _MARGIN)

    def show(self, view: View) -> None:
        if view is self.view:
            self.redraw()
            return
        self.view.top = self.scroll_offset.y
        self.view = view
        self._lay_out(view.top)

    def redraw(self) -> None:
        self.view.invalidate()
        self.on_resize()

    def on_resize(self) -> None:
        """Lay the rows out again, keeping the cursor on its row and that row's place on screen."""
        old, cursor, top = self.rows, self.view.cursor, self.scroll_offset.y
        if cursor is not None and isinstance(old, list) and cursor < len(old):
            self.view.cursor = _same_row(old, cursor, self._fitting_rows())
            top += (self.view.cursor - cursor) * (top > 0)
        self._lay_out(top)

    def _fitting_rows(self) -> Sequence[Row]:
        rows = self.view.rows(self._width, self.shown)
        if not self.view.must_fit or (excess := len(rows) - self.size.height) <= 0:
            return rows
        spaces = [index for index, row in enumerate(rows) if row.kind == "space"]
        dropped = set(spaces[-excess:])
        return [row for index, row in enumerate(rows) if index not in dropped]

    def _lay_out(self, top: int) -> None:
        if not self.size.width:
            return
        view, self.rows = self.view, self._fitting_rows()
        self.virtual_size = Size(self._width, len(self.rows))
        is_arrival, view.has_been_shown = not view.has_been_shown, True
        if view.wanted is not None:
            found = (i for i, row in enumerate(self.rows) if row.anchor == view.wanted)
            view.cursor, view.wanted = next(found, view.cursor), None
        cursor = min(view.cursor or 0, len(self.rows) - 1)
        view.cursor = self._item(cursor, 1) if self.rows else None
        if view.cursor is None and self.rows:
            view.cursor = self._item(cursor, -1)
        is_far = (view.cursor or 0) > self.size.height * 2 // 3
        if is_arrival and is_far and not view.must_fit:  # what belongs to it comes below it
            top = (view.cursor or 0) - _CONTEXT
        self._scroll(top)
        self._reveal()
        self.refresh()

    def _item(self, start: int, step: int) -> int | None:
        """Return the index of the first row from `start` on at which the cursor can stop."""
        indices = range(start, len(self.rows) if step > 0 else -1, step)
        return next((index for index in indices if self.rows[index].kind == "item"), None)

    def _end_of(self, index: int) -> int:
        following = range(index + 1, len(self.rows))
        return next((i for i in following if self.rows[i].kind != "more"), len(self.rows))

    def _scroll(self, top: int) -> None:
        top = max(0, min(top, len(self.rows) - self.size.height))
        # Set directly: `scroll_to` would wait for the layout of the new rows, a frame later.
        self.scroll_target_y = self.scroll_y = top

    def _reveal(self) -> None:
        if (cursor := self.view.cursor) is not None:
            lowest = self._end_of(cursor) - self.size.height
            self._scroll(min(max(self.scroll_offset.y, lowest), cursor - _CONTEXT))
        self._mark()

    def _mark(self) -> None:
        """Draw again only the rows that the cursor leaves and enters."""
        cursor, left = self.view.cursor, self._marked
        self._marked = range(0) if cursor is None else range(cursor, self._end_of(cursor))
        for rows in (left, self._marked):
            self.refresh_lines(rows.start, len(rows))
        self.post_message(self.Moved())

    def go(self, index: int | None) -> None:
        if index is not None:
            self.view.cursor = index
        self._reveal()

    def find(self, step: int, *, from_here: bool = False) -> bool:
        """Move to the next row that has the sought text."""
        count, sought = len(self.rows), self.sought.casefold()
        here = self.view.cursor or 0
        start = here if from_here else self._end_of(here) if step > 0 else here - 1
        for index in ((start + step * offset) % count for offset in range(count)):
            if sought in self.rows[index].text.plain.casefold():
                toward = -1 if self.rows[index].kind == "more" else 1
                found = self._item(index, toward)
                if found != here or from_here or self.rows[index].kind != "label":
                    self.go(found)
                    self.refresh()
                    return True
        return False

    def action_move(self, step: int) -> None:
        if (index := self._item((self.view.cursor or 0) + step, step)) is None:
            self._scroll(self.scroll_offset.y + step * self.size.height)  # to what has no cursor
        else:
            self.go(index)

    def action_turn(self, step: int) -> None:
        distance = step * (self.size.height - _CONTEXT)
        self._scroll(self.scroll_offset.y + distance)
        self._go_near((self.view.cursor or 0) + distance, step)

    def action_end(self, step: int) -> None:
        self._scroll(step * len(self.rows))
        self._go_near(step * len(self.rows), step)

    def _go_near(self, index: int, step: int) -> None:
        index = max(0, min(index, len(self.rows) - 1))
        found = self._item(index, step)
        self.go(self._item(index, -step) if found is None else found)

    def action_shift(self, step: int) -> None:
        row = self.row
        if (view := self.view.shifted(step, row)) is not None:
            self.show(view)
        elif row and row.spots:
            last = len(row.spots) - 1
            self.view.column = max(0, min(min(self.view.column, last) + step, last))
            self._reveal()

    async def action_choose(self) -> None:
        if spot := self.spot:
            await self._choose(spot.target)

    async def on_click(self, event: events.Click) -> None:
        """A click selects, and a click on what is selected opens it."""
        index, view = event.y + self.scroll_offset.y, self.view
        if index >= len(self.rows) or self.rows[index].kind in ("label", "space"):
            return
        before = view.cursor, self.spot and self.spot.start
        view.cursor = self._item(index, -1)
        row = self.rows[view.cursor or 0]
        starts = (cell_len(row.text.plain[: spot.start]) + _GUTTER for spot in row.spots)
        view.column = max(0, sum(start <= event.x for start in starts) - 1)
        self._mark()  # without scrolling, which would move it from under a double click
        if before == (view.cursor, self.spot and self.spot.start):
            await self.action_choose()

    def render_line(self, y: int) -> Strip:
        index, cursor = y + self.scroll_offset.y, self.view.cursor
        if index >= len(self.rows):
            return Strip.blank(self.size.width, self.rich_style)
        text = fitted(self.rows[index].text, self._width)
        if index == cursor and (spot := self.spot):
            text.stylize("reverse not dim", spot.start, spot.end)
        if self.sought:
            text.highlight_words([self.sought], "bold underline not dim", case_sensitive=False)
        whole = Text().join([line(("▌ " if index in self._marked else "  ", KEY)), text])
        strip = Strip(whole.render(self.app.console)).apply_style(self.rich_style)
        return strip.adjust_cell_length(self.size.width, self.rich_style)


def _same_row(old: Sequence[Row], cursor: int, new: Sequence[Row]) -> int:
    """Return the index in `new` of the row that the cursor was on in `old`.

    That is the row with the same text below the same anchor, or else the one as far below it.
    """
    start = next((i for i in range(cursor, -1, -1) if old[i].anchor is not None), None)
    anchors = (
        i for i, row in enumerate(new) if start is not None and row.anchor == old[start].anchor
    )
    new_start = next(anchors, 0)
    guess = new_start + cursor - (start or 0)
    same = (i for i in range(new_start, len(new)) if new[i].text.plain == old[cursor].text.plain)
    return guess if cursor == start else min(same, key=lambda i: abs(i - guess), default=guess)
