"""pytest, and xdist's workers."""

from hangscope.plugins.plugin import Plugin

PLUGIN = Plugin(
    "pytest",
    modules=["_pytest"],
    readers=f"{__name__}.read:READERS",
    rules=f"{__name__}.rules:RULES",
)
