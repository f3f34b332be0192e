"""The variables and settings by which a finding's culprits differ from other ranks."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from hangscope.model.diagnosis import Address, Difference, Finding
from hangscope.model.overview import State
from hangscope.report.marks import FIRST_DIFFERENCES, MARKS, VALUES_OF_NOW, counted
from hangscope.report.styled import line
from hangscope.tui import rows as make
from hangscope.tui.rows import PLACE, Row
from hangscope.tui.source_lines import code
from hangscope.tui.views.view import JobView, Shown
from hangscope.verdict.overview import Inspection


def summary(inspection: Inspection, finding: Finding, width: int) -> Iterator[Row]:
    page = Differences(inspection, finding)
    yield from make.heading("What differs", width, "as it is now") if finding.differences else ()
    for difference in finding.differences[:FIRST_DIFFERENCES]:
        text = line((difference.name, "bold"), "  ", str(difference))
        yield from make.paragraph(text, width, "• ", page, "compare")
    if (rest := len(finding.differences) - FIRST_DIFFERENCES) > 0:
        yield make.item(line((f"… {counted(rest, 'more value')}", "dim")), page, "compare")


class Differences(JobView):
    """Each difference with the line that reads it, and a row for each value."""

    tab = "verdict"

    def __init__(self, inspection: Inspection, finding: Finding) -> None:
        super().__init__(inspection)
        self._finding = finding

    def draw(self, width: int, shown: Shown) -> Sequence[Row]:
        rows = (row for own in self._finding.differences for row in self._rows(own, width))
        note = make.paragraph(line((f"The {VALUES_OF_NOW}.", "dim")), width)
        return [*rows, make.space(), *note]

    def _rows(self, difference: Difference, width: int) -> Iterator[Row]:
        at = difference.location
        yield from make.heading(difference.name, width, line((str(at or ""), PLACE)))
        if at and at.text:
            yield Row(line((f" {at.line} │ ", "dim")) + code(at.text), "more")
        size = max(len(ranks.phrase()) for ranks, _ in difference.values) + 2
        for ranks, value in difference.values:
            state: State = "culprit" if ranks & self._finding.ranks else "waiting"
            who = line((f"{ranks.phrase():{size}}", f"bold {MARKS[state][1]}"))
            yield make.item(make.mark(state) + who + line(value), Address(next(iter(ranks))))
