"""This plug-in's rules."""

from __future__ import annotations

from hangscope.analyzers.rules import Rules
from hangscope.plugins.nccl import causes, logs

RULES = Rules(
    obstacles=[causes.odd_counts],
    log_patterns=logs.PATTERNS,
    log_rules=logs.LOG_RULES,
)
