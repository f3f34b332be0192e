"""Python's threads, with their locks, queues, events and futures, and the GIL."""

from hangscope.plugins.plugin import Plugin

PLUGIN = Plugin("threads", rules=f"{__name__}.rules:RULES")
