"""This plug-in's rules."""

from __future__ import annotations

from hangscope.analyzers.rules import Clue, Rule, Rules, Stage
from hangscope.plugins.frameworks import advice, waits

RULES = Rules(
    waits=[Rule(Clue.LIBRARY, waits.worker_wait)],
    reviews=[Rule(Stage.ADVICE, advice.advise)],
)
