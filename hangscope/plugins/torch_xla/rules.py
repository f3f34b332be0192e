"""This plug-in's rules."""

from __future__ import annotations

from hangscope.analyzers.rules import Clue, Rule, Rules
from hangscope.plugins.torch_xla import causes

RULES = Rules(
    waits=[Rule(Clue.LIBRARY, causes.xla_batch_wait)],
    obstacles=[causes.shared_group],
)
