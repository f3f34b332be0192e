"""Pages to read: the keys, and a finding's causes and fixes."""

from __future__ import annotations

from collections.abc import Sequence

from rich.console import Console
from rich.markdown import Markdown
from rich.text import Text
from rich.theme import Theme

from hangscope.model.overview import State
from hangscope.report import explain
from hangscope.report.styled import line
from hangscope.tui import rows as make
from hangscope.tui.rows import KEY, PLACE, Row
from hangscope.tui.views.view import Shown, View

_KEYS = [
    ("1 2 3 4, Tab", "Verdict, Stacks, Collectives, Rank"),
    ("↑ ↓ j k", "move; also PgUp, PgDn, g and G, the wheel and a click"),
    ("← → h l", "along the map; to other ranks, collectives or stacks"),
    ("Enter, Escape", "open what is under the cursor, and come back"),
    ("/, n, N", "search; next, previous. A rank's number or a host opens it"),
    ("f i c", "unfold library frames, idle threads, native frames"),
    ("s", "on Stacks: this stack side by side with another"),
    ("r", "capture a live job again, and mark what moved"),
    ("[ ]", "the earlier or the later incident or capture"),
    ("e", "export as Markdown or HTML"),
    ("q", "quit. To select text with the mouse, hold Shift"),
]
_STATES: dict[State, str] = {
    "culprit": "the waiting ends here",
    "waiting": "for another, or idle",
    "running": "getting work done",
    "moved": "since the last capture",
    "ended": "exited, or crashed",
    "unseen": "not in the capture",
    "unclear": "may or may not move",
}
_MARKDOWN = Theme({"markdown.code": PLACE, "markdown.h2": "bold", "markdown.item.bullet": "none"})


class Help(View):
    must_fit = True

    def draw(self, width: int, shown: Shown) -> Sequence[Row]:
        rows = make.heading("Keys", width)
        for keys, effect in _KEYS:
            rows += make.paragraph(line(effect), width, line((f"{keys:15}", KEY)))
        rows += make.heading("Signs", width)
        signs = [
            make.fitted(make.mark(state) + line(f"{state:9}", (meaning, "dim")), 36)
            for state, meaning in _STATES.items()
        ]
        across = max(1, width // 36)
        return rows + [
            Row(Text().join(signs[i : i + across])) for i in range(0, len(signs), across)
        ]


class Explanation(View):
    tab = "verdict"

    def __init__(self, code: str) -> None:
        super().__init__()
        self._code = code

    def draw(self, width: int, shown: Shown) -> Sequence[Row]:
        console = Console(width=width, theme=_MARKDOWN)
        page = explain.pages().get(self._code, "\nThis code is a plug-in's, and has no page.")
        body = Markdown(page.partition("\n")[2], "ansi_light", hyperlinks=False)
        rows = make.heading(self._code, width, f"hangscope explain {self._code}")
        for segments in console.render_lines(body, pad=False):
            text = Text.assemble(*((s.text, s.style or "") for s in segments))
            rows.append(Row(text, "item" if text.plain.strip() else "label"))
        return rows
