"""asyncio's tasks and event loops, uvloop's too. A task is recorded as a thread is."""

from hangscope.plugins.plugin import Plugin

PLUGIN = Plugin("asyncio", rules=f"{__name__}.rules:RULES")
