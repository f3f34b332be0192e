"""Operations between ranks, whichever library makes them."""

from hangscope.plugins.plugin import Plugin

PLUGIN = Plugin("collectives", rules=f"{__name__}.rules:RULES")
