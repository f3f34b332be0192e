"""Rows of text, of which every view is made.

Only the terminal's own sixteen colours are used, on its own background, so the screens suit a
light terminal as well as a dark one without having to find out which it is.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal, overload

from rich.cells import cell_len, chop_cells
from rich.text import Text

from hangscope.model.overview import State
from hangscope.report.marks import MARKS
from hangscope.report.styled import line

PLACE = "cyan"
KEY = "bold cyan"


@dataclass(slots=True, frozen=True)
class Spot:
    """Characters of a row that lead somewhere.

    A target is one that `routes` knows, an Action, or a function that changes the view.
    """

    start: int
    end: int
    target: object
    hint: str = "open"  # what the footer says of Enter


@dataclass(slots=True)
class Row:
    text: Text
    # The cursor stops at an item, and covers the "more" rows after it. A "space" is dropped
    # if a view must fit the screen; a "label" stays.
    kind: Literal["item", "more", "label", "space"] = "item"
    spots: Sequence[Spot] = ()
    anchor: Hashable = None  # by which the cursor finds it again


class LazyRows(Sequence[Row]):
    """A long list, of which only the rows that are looked at are ever made."""

    def __init__(self, head: Sequence[Row], count: int, make: Callable[[int], Row]) -> None:
        self._head, self._count, self._make = head, count, lru_cache(maxsize=256)(make)

    def __len__(self) -> int:
        return len(self._head) + self._count

    @overload
    def __getitem__(self, index: int) -> Row: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Row]: ...
    def __getitem__(self, index: int | slice) -> Row | Sequence[Row]:
        if isinstance(index, slice):
            return [self[i] for i in range(len(self))[index]]
        index = range(len(self))[index]
        return self._head[index] if index < len(self._head) else self._make(index - len(self._head))


def space() -> Row:
    return Row(Text(), "space")


def item(
    text: Text,
    target: object = None,
    hint: str = "open",
    *,
    handle: tuple[int, int] = (0, 0),
    anchor: Hashable = None,
) -> Row:
    """Return a row at which the cursor can stop. `handle` is the part that then lights up."""
    return Row(text, "item", [] if target is None else [Spot(*handle, target, hint)], anchor)


def heading(title: str, width: int, note: Text | str = "") -> list[Row]:
    """Return the rows of a heading, such as `Title ──────── note`, after a blank one."""
    left = line((title, "bold"), " ")
    right = line(" ") + (line((note, "dim")) if isinstance(note, str) else note) if note else Text()
    if left.cell_len + right.cell_len + 2 > width and right:
        return [*heading(title, width), *(Row(r, "label") for r in wrapped(right[1:], width))]
    rule = line(("─" * (width - left.cell_len - right.cell_len), "dim"))
    return [space(), Row(left + rule + right, "label")]


def prose(sentence: str, style: str = "") -> Text:
    """Return a sentence as text in which `quoted` words stand out."""
    text = line((sentence, style))
    text.highlight_regex("`[^`]+`", PLACE)
    return text


def wrapped(text: Text, width: int) -> list[Text]:
    """Wrap text between words, but never inside `rank 2`, nor inside a `command` that fits."""
    width, words = max(width, 8), text.plain
    pieces, start, end = [], 0, 0
    for word in re.finditer(rf"(?:`[^`]{{1,{width - 3}}}`|\b(?:ranks?|pid) \d|\S)+", words):
        if end > start and cell_len(words[start : word.end()]) > width:
            pieces.append((start, end))
            start = word.start()
        end = word.end()
        if cell_len(words[start:end]) > width:
            for part in chop_cells(words[start:end], width)[:-1]:
                pieces.append((start, start + len(part)))
                start += len(part)
    return [text[first:last] for first, last in [*pieces, (start, end)]]


def paragraph(
    text: Text,
    width: int,
    lead: Text | str = "",
    target: object = None,
    hint: str = "open",
    *,
    anchor: Hashable = None,
) -> list[Row]:
    """Return `text` as rows, wrapped in a column to the right of `lead`."""
    lead = line(lead) if isinstance(lead, str) else lead
    first, *rest = wrapped(text, width - lead.cell_len)
    indent = line(" " * lead.cell_len)
    return [
        item(lead + first, target, hint, anchor=anchor),
        *(Row(indent + row, "more") for row in rest),
    ]


def note(sentence: str, width: int, style: str = "dim") -> list[Row]:
    return [Row(row, "label") for row in wrapped(prose(sentence, style), width)]


def nothing_to_show(title: str, why: str, remedies: Sequence[str], width: int) -> list[Row]:
    rows = [*heading(title, width), *note(why, width, ""), *heading("How to get them", width)]
    return rows + [row for remedy in remedies for row in paragraph(prose(remedy), width, "• ")]


def mark(state: State) -> Text:
    return line(MARKS[state], " ")


def fitted(text: Text, width: int) -> Text:
    """Return a copy of `text`, cut or padded to exactly `width`."""
    text = text.copy()
    text.truncate(max(width, 1), overflow="ellipsis", pad=True)
    return text
