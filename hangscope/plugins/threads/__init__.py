"""Python's threads, with their locks, queues, events, futures and pools, and the GIL."""

from hangscope.plugins.plugin import Plugin
from hangscope.plugins.threads.facts import ERROR, EXECUTOR, FLAGS, LIMITER, WORKERS

PLUGIN = Plugin(
    "threads",
    facts=[ERROR, EXECUTOR, FLAGS, LIMITER, WORKERS],
    readers=f"{__name__}.read:READERS",
    rules=f"{__name__}.rules:RULES",
)
