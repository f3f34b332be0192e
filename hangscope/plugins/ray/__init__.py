"""Ray's drivers, tasks and actors."""

from hangscope.plugins.plugin import Plugin
from hangscope.plugins.ray.facts import RAY_CALL, RAY_FOLDER, RAY_PROCESS, RAY_WAIT

PLUGIN = Plugin(
    "ray",
    modules=["ray"],
    facts=[RAY_CALL, RAY_FOLDER, RAY_PROCESS, RAY_WAIT],
    readers=f"{__name__}.read:READERS",
    rules=f"{__name__}.rules:RULES",
)
