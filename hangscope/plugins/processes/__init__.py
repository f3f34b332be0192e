"""Child processes: joins, pools, pipes and forks."""

from hangscope.plugins.plugin import Plugin

PLUGIN = Plugin("processes", rules=f"{__name__}.rules:RULES")
