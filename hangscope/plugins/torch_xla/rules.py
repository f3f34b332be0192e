"""This plug-in's rules."""

from __future__ import annotations

from hangscope.analyzers.rules import Clue, Rule, Rules, Stage
from hangscope.plugins.torch_xla import causes, loader

RULES = Rules(
    waits=[Rule(Clue.LIBRARY, loader.xla_batch_wait)],
    reviews=[Rule(Stage.DEVICE_FAULT, causes.review_replicas)],
)
