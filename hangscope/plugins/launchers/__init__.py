"""Launchers and schedulers, which start a job and report how it ended."""

from hangscope.plugins.plugin import Plugin

PLUGIN = Plugin("launchers", rules=f"{__name__}.rules:RULES")
