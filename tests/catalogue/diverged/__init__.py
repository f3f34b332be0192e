"""Programs whose ranks part, with the culprits and the reason that a report must give."""

from catalogue.diverged import kinds, reported

CASES = [*kinds.CASES, *reported.CASES]
