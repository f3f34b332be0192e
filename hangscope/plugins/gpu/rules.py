"""This plug-in's rules."""

from __future__ import annotations

from hangscope.analyzers.rules import Rule, Rules, Stage
from hangscope.plugins.gpu import activity, binding, faults, logs

RULES = Rules(
    awaits_working_device=[activity.awaits_computing_gpu],
    reviews=[
        Rule(Stage.DEVICE_FAULT, binding.review_binding),
        Rule(Stage.DEVICE_FAULT, faults.review_errors),
        Rule(Stage.DEVICE_ACTIVITY, faults.review_activity),
    ],
    error_patterns=logs.PATTERNS,
)
