"""This plug-in's rules."""

from __future__ import annotations

from hangscope.analyzers.rules import Clue, Rule, Rules
from hangscope.plugins.frameworks import advice, waits

RULES = Rules(
    waits=[Rule(Clue.LIBRARY, waits.worker_wait)],
    advisers=[advice.advise],
)
