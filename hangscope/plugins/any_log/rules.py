"""This plug-in's rules."""

from __future__ import annotations

from hangscope.analyzers.rules import Rule, Rules, Stage
from hangscope.plugins.any_log import causes, logs

RULES = Rules(
    reviews=[Rule(Stage.LAST_RESORT, causes.review_files)],
    peer_errors=[logs.PEER_ERROR],
    log_patterns=logs.PATTERNS,
    log_rules=logs.LOG_RULES,
)
