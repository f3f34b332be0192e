"""The lines above and below the page. All that they name can be clicked."""

from __future__ import annotations

from collections.abc import Sequence

from rich.style import Style
from rich.text import Text
from textual.strip import Strip
from textual.widget import Widget

from hangscope.report.styled import line
from hangscope.tui.rows import KEY, fitted
from hangscope.tui.views.view import TABS, Key, View

_KEY_NAMES = {"↵": "enter", "esc": "escape", "←→": "right", "[ ]": "["}


class Bar(Widget):
    DEFAULT_CSS = "Bar { height: 1; }"
    auto_links = False  # which would underline all that can be clicked

    def __init__(self, name: str) -> None:
        super().__init__(id=name)
        self.text = Text()

    def update(self, text: Text) -> None:
        if text != self.text:
            self.text = text
            self.refresh()

    def render_line(self, y: int) -> Strip:
        segments = fitted(self.text, self.size.width).render(self.app.console)
        return Strip(segments).apply_style(self.rich_style)


def _pressing(key: str, text: Text) -> Text:
    text.stylize(Style(meta={"@click": f"app.simulate_key({_KEY_NAMES.get(key, key)!r})"}))
    return text


def header(view: View, name: str, place: tuple[int, int], width: int) -> Text:
    """Return the top line: the tabs and the capture's name. `place` is its number, of how many."""
    tabs = Text()
    for number, other in enumerate(TABS, 1):
        parts = ((f" {number} ", KEY), f"{other.title()} ")
        if other == view.tab:
            parts = ((f" {number} {view.title or other.title()} ", "bold reverse"), "")
        tabs += _pressing(str(number), line(*parts))
    steps = Text()
    if place[1] > 1:
        steps = _pressing("[", line(("  [ ", KEY))) + line(f"{place[0]} of {place[1]}")
        steps += _pressing("]", line((" ]", KEY)))
    room, title = width - tabs.cell_len - steps.cell_len - 3, line((name, "dim"))
    if title.cell_len > room:  # its end tells it from its neighbours
        title = line(("…", "dim")) + title[len(title) - room + 1 :] if room > 4 else Text()
    return tabs + line(" " * (room + 2 - title.cell_len)) + title + steps


def footer(keys: Sequence[Key], width: int) -> Text:
    """Return the bottom line, with as many keys as fit. Help and quit are always there."""
    shown, last = list(keys), [("?", "help"), ("q", "quit")]
    while shown and sum(len(key) + len(effect) + 3 for key, effect in shown + last) > width + 1:
        shown.pop()
    parts = (_pressing(key, line((key, KEY), f" {effect}")) for key, effect in shown + last)
    return line(" ") + Text("  ").join(parts)
