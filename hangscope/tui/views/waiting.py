"""Ranks against time, shaded by how much they wait. The one that does not wait is the late one."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from statistics import fmean

from rich.text import Text

from hangscope.model.diagnosis import Address
from hangscope.report import waiting
from hangscope.report.marks import MARKS
from hangscope.report.styled import line
from hangscope.tui import rows as make
from hangscope.tui.rows import Row
from hangscope.tui.views.view import JobView, Shown
from hangscope.verdict.overview import Inspection

_SHADES = "·░▒▓█"
_ON_THE_VERDICT, _ON_ITS_OWN = 5, 20  # rows


def summary(inspection: Inspection, width: int) -> Iterator[Row]:
    if pace := inspection.diagnosis.pace:
        yield from _picture(inspection, list(pace.waiting), _ON_THE_VERDICT, width)


class Waiting(JobView):
    """The picture of waiting, zoomed in on some of the ranks."""

    tab = "verdict"

    def __init__(self, inspection: Inspection, ranks: Sequence[int]) -> None:
        super().__init__(inspection)
        self._ranks = ranks

    def draw(self, width: int, shown: Shown) -> Sequence[Row]:
        return list(_picture(self.inspection, self._ranks, _ON_ITS_OWN, width))


def _picture(inspection: Inspection, ranks: Sequence[int], most: int, width: int) -> Iterator[Row]:
    pace = inspection.diagnosis.pace
    assert pace
    bands = waiting.bands(pace, ranks, most)
    darkest, names = waiting.darkest(bands), [band.name for band in bands]
    legend = line(("0 ", "dim"), _SHADES, (f" {darkest:.0f}%", "dim"))
    yield from make.heading(waiting.title(pace), width, legend)
    name_width = max(map(len, names)) + 2
    for band, name in zip(bands, names, strict=True):
        style = MARKS["culprit"][1] if band.is_culprit else ""
        label = (make.mark("culprit") if band.is_culprit else line("  ")) + line((name, style))
        cells = _cells(band.cells, darkest, max(width - name_width - 7, 8))
        text = make.fitted(label, name_width + 1) + cells + line((f" {band.waiting:4.0%}", style))
        is_one = len(band.ranks) == 1
        target = Address(band.ranks[0]) if is_one else Waiting(inspection, band.ranks)
        yield make.item(text, target, "open" if is_one else "zoom in", handle=(2, 2 + len(name)))


def _cells(percents: Sequence[float], darkest: float, width: int) -> Text:
    starts = [column * len(percents) // width for column in range(width + 1)]
    means = (fmean(percents[a : max(b, a + 1)]) for a, b in zip(starts, starts[1:], strict=False))
    return line(("".join(_SHADES[round(4 * mean / darkest)] for mean in means), "yellow"))
