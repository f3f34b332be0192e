"""The runtimes that hangscope knows. Their order makes no difference."""

from __future__ import annotations

from importlib import import_module

from hangscope.analyzers.rules import Rules, combine

_FOLDERS = [
    "any_log",
    "asyncio",
    "collectives",
    "files",
    "frameworks",
    "gpu",
    "jax",
    "launchers",
    "mpi",
    "nccl",
    "notebooks",
    "processes",
    "pytest",
    "ray",
    "servers",
    "sockets",
    "threads",
    "torch",
    "torch_xla",
    "tpu",
]
ALL_RULES: list[Rules] = [
    import_module(f"hangscope.plugins.{folder}.rules").RULES for folder in _FOLDERS
]
RULES = combine(ALL_RULES)
