"""The signs and words that the TUI and the HTML page share. No sign depends on its colour."""

from __future__ import annotations

from hangscope.model.diagnosis import Confidence, Finding
from hangscope.model.overview import Entry, Fold, State

# The sign, and its style on a terminal.
MARKS: dict[State, tuple[str, str]] = {
    "culprit": ("X", "bold red"),
    "ended": ("†", "bold magenta"),
    "unseen": ("?", "bold magenta"),
    "moved": ("»", "bold green"),
    "unclear": ("·", ""),
    "running": ("●", "green"),
    "waiting": ("○", ""),
}
CONFIDENCES: dict[Confidence, str] = {
    "confirmed": "the evidence proves it",
    "likely": "one explanation fits",
    "possible": "other explanations fit too",
}
VALUES_OF_NOW = "values are as they are now, and may have changed since the ranks parted"
FIRST_DIFFERENCES = 3  # that a report shows beside its finding
DIFFERENCE_COLUMNS = ("name", "ranks", "value", "read at")
ENTRY_LEGEND = "✓ done   ▸ in it   • issued   – not reached   ? not known"
_ENTRIES = {"done": "✓", "pending": "▸", "issued": "•", "missing": "–", "unknown": "?"}
_UNNAMED = {"missing": "not reached", "issued": "issued"}


def counted(count: int, noun: str) -> str:
    """Return a count with its noun, such as `1 rank` or `16,384 ranks`."""
    return f"{count:,} {noun}{'' if count == 1 else 'es' if noun.endswith('s') else 's'}"


def tally(state: State, count: int) -> str:
    return counted(count, state) if state == "culprit" else f"{count:,} {state}"


def entry_text(entry: Entry) -> str:
    return f"{_ENTRIES[entry.progress]} {entry.name or _UNNAMED.get(entry.progress, '')}".rstrip()


def difference_rows(finding: Finding) -> list[tuple[str, str, str, str]]:
    """Return a table's rows: name, ranks, value and line. A name and its line stand once."""
    return [
        (own.name * (not index), str(ranks), value, str(own.location or "") * (not index))
        for own in finding.differences
        for index, (ranks, value) in enumerate(own.values)
    ]


def fold_text(fold: Fold) -> str:
    return f"… {counted(fold.count, 'frame')} of {fold.libraries}: {fold.functions}"
