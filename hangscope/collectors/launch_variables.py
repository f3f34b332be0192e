"""The rank and world size that a launcher gives a process in its environment."""

from __future__ import annotations

from collections.abc import Mapping

from hangscope.ranks import MAX_RANK

# The innermost launcher first: under `srun torchrun`, Slurm numbers the launchers.
RANK_VARIABLES = [
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
]


def number(variables: Mapping[str, str], name: str) -> int | None:
    text = variables.get(name, "")
    return int(text) if text.isdecimal() and len(text) < 9 and int(text) < MAX_RANK else None


def given_rank(variables: Mapping[str, str]) -> tuple[int, int | None, str] | None:
    """The rank, the world size, and the variable that holds the rank."""
    for rank_name, size_name in RANK_VARIABLES:
        rank, size = number(variables, rank_name), number(variables, size_name)
        # A batch script and `srun --pty bash` are task 0 too, of no step or a step of one.
        if rank is not None and (rank_name != "SLURM_PROCID" or (size or 0) > 1):
            return rank, size, rank_name
    return None
