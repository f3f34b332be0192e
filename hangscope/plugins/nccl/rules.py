"""This plug-in's rules."""

from __future__ import annotations

from hangscope.analyzers.rules import Rule, Rules, Stage
from hangscope.plugins.nccl import causes, logs

RULES = Rules(
    reviews=[Rule(Stage.LOG, causes.review_counts)],
    log_patterns=logs.PATTERNS,
    log_rules=logs.LOG_RULES,
)
