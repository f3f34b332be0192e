"""torch_xla's replicas and loaders."""

from hangscope.plugins.plugin import Plugin

PLUGIN = Plugin(
    "torch_xla",
    modules=["torch_xla"],
    readers=f"{__name__}.read:READERS",
    rules=f"{__name__}.rules:RULES",
)
