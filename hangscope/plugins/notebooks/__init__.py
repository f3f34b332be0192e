"""IPython's cells, in a notebook's kernel."""

from hangscope.plugins.plugin import Plugin

PLUGIN = Plugin(
    "notebooks",
    modules=["IPython"],
    readers=f"{__name__}.read:READERS",
    rules=f"{__name__}.rules:RULES",
)
