"""The tasks of asyncio, uvloop and any other scheduler. A task is recorded like a thread."""

from hangscope.plugins.plugin import Plugin

PLUGIN = Plugin("asyncio", rules=f"{__name__}.rules:RULES")
