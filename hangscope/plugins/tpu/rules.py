"""This plug-in's rules."""

from __future__ import annotations

from hangscope.analyzers.rules import Rule, Rules, Stage
from hangscope.plugins.tpu import logs, start

RULES = Rules(
    activities=[start.activity],
    reviews=[Rule(Stage.DEVICE_FAULT, start.review_start)],
    log_patterns=logs.DIGESTS,
    log_rules=logs.LOG_RULES,
    error_patterns=logs.PATTERNS,
)
