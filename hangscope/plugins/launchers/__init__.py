"""What starts a job, and reports on its end."""

from hangscope.plugins.plugin import Plugin

PLUGIN = Plugin("launchers", rules=f"{__name__}.rules:RULES")
