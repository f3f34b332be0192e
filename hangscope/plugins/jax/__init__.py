"""JAX and XLA."""

from hangscope.plugins.jax.facts import ACCELERATOR, JAX_STATE, SAVED_STEP, XLA_WAIT
from hangscope.plugins.plugin import Plugin

PLUGIN = Plugin(
    "jax",
    modules=["jax"],
    facts=[ACCELERATOR, JAX_STATE, SAVED_STEP, XLA_WAIT],
    readers=f"{__name__}.read:READERS",
    rules=f"{__name__}.rules:RULES",
)
