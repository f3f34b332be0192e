"""Printing styled lines, whatever the terminal can and cannot show."""

from __future__ import annotations

import io
import sys
from collections.abc import Iterable

from rich.console import Console
from rich.text import Text

_WIDEST = 120
_ASCII = str.maketrans({"└": "`", "├": "|", "│": "|", "─": "-", "…": "~"})


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """rich would exit with 1, which means "the job hangs"."""
        self.quiet = True


def console(*, stderr: bool = False) -> Console:
    stream = sys.stderr if stderr else sys.stdout
    if isinstance(stream, io.TextIOWrapper):
        stream.reconfigure(errors="backslashreplace")
    screen = _Console(stderr=stderr, markup=False, highlight=False, emoji=False)
    screen.width = max(40, min(screen.width, _WIDEST))
    return screen


def print_lines(screen: Console, lines: Iterable[Text]) -> None:
    with screen:  # in one write, so that the job's own output cannot land in the middle
        for text in lines:
            if screen.options.ascii_only:
                text.plain = text.plain.translate(_ASCII)
            screen.print(text, soft_wrap=True)
