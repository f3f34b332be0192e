"""NCCL's own warnings, log of calls and RAS service."""

from hangscope.plugins.plugin import Plugin

PLUGIN = Plugin("nccl", rules=f"{__name__}.rules:RULES")
