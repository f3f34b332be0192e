"""asyncio's tasks and event loops, including uvloop's. A task is recorded like a thread."""

from hangscope.plugins.plugin import Plugin

PLUGIN = Plugin("asyncio", rules=f"{__name__}.rules:RULES")
