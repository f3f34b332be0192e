"""torch.distributed on gloo, NCCL and MPI, its DataLoader, and torchrun."""

from hangscope.plugins.plugin import Plugin

PLUGIN = Plugin("torch", rules=f"{__name__}.rules:RULES")
