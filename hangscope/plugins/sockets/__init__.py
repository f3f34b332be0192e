"""Connections to other programs."""

from hangscope.plugins.plugin import Plugin
from hangscope.plugins.sockets.facts import ZEROMQ_PEERS

PLUGIN = Plugin(
    "sockets",
    facts=[ZEROMQ_PEERS],
    readers=f"{__name__}.read:READERS",
    rules=f"{__name__}.rules:RULES",
)
