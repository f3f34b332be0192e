"""Programs whose ranks part, with the culprits and the reason that a report must give."""

from catalogue.diverged import kinds, more_reported, reported

CASES = [*kinds.CASES, *reported.CASES, *more_reported.CASES]
