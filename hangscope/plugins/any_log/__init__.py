"""What a log or stack of any program shows."""

from hangscope.plugins.plugin import Plugin

PLUGIN = Plugin("any_log", rules=f"{__name__}.rules:RULES")
