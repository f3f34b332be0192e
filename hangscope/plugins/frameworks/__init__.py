"""The waits and fixes of the training frameworks that `hangscope.frameworks` describes."""

from hangscope.plugins.plugin import Plugin

PLUGIN = Plugin("frameworks", rules=f"{__name__}.rules:RULES")
