"""The start of a TPU slice, and the lock on its chips."""

from hangscope.plugins.plugin import Plugin

PLUGIN = Plugin("tpu", readers=f"{__name__}.read:READERS", rules=f"{__name__}.rules:RULES")
