"""NVIDIA GPUs: their faults, their activity, and which task sees which."""

from hangscope.plugins.plugin import Plugin

PLUGIN = Plugin("gpu", rules=f"{__name__}.rules:RULES")
