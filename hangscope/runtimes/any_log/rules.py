"""This runtime's rules, for the registry."""

from __future__ import annotations

from hangscope.analyzers.runtime import Rule, Runtime, Stage
from hangscope.runtimes.any_log import causes, logs

RUNTIME = Runtime(
    reviews=[Rule(Stage.LAST_RESORT, causes.review_files)],
    peer_errors=[logs.PEER_ERROR],
    log_forms=logs.FORMS,
    meanings=logs.MEANINGS,
)
