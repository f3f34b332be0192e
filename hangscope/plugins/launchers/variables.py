"""The rank and world size that a launcher gives a process in its environment."""

from __future__ import annotations

from collections.abc import Mapping

from hangscope.model.ranks import MAX_RANK

# The innermost launcher first: under `srun torchrun`, Slurm numbers the launchers.
RANK_VARIABLES = [
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
]


def number(text: str | None) -> int | None:
    """Parse a rank or a count. Return None unless it is a decimal number below MAX_RANK."""
    return (
        int(text) if text and text.isdecimal() and len(text) < 9 and int(text) < MAX_RANK else None
    )


def given_rank(variables: Mapping[str, str]) -> tuple[int, int | None, str] | None:
    """Return the rank and world size that a launcher has set, and the rank's variable, or None."""
    for rank_name, size_name in RANK_VARIABLES:
        rank, size = number(variables.get(rank_name)), number(variables.get(size_name))
        # A batch script and `srun --pty bash` are task 0 too, of no step or a step of one.
        if rank is not None and (rank_name != "SLURM_PROCID" or (size or 0) > 1):
            return rank, size, rank_name
    return None


def items(text: str | None) -> list[str]:
    """Split a comma-separated list, and drop the empty items."""
    return [item.strip() for item in (text or "").split(",") if item.strip()]
