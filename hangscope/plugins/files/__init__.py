"""File locks, file systems and terminals."""

from hangscope.plugins.plugin import Plugin

PLUGIN = Plugin("files", rules=f"{__name__}.rules:RULES")
