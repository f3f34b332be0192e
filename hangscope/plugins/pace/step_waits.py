"""For how long each rank waited for others, in each step of a job."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from statistics import median_high
from typing import Literal

# What the waits are known from. On a GPU, `issues` may have cost nothing: it had other work.
Source = Literal["arrivals", "issues", "glances"]


@dataclass
class StepWaits:
    steps: list[float]  # how long each took; one may stand for several short ones
    waits: dict[int, list[float]]  # by rank
    source: Source
    # Of the waits that follow from `issues`, the share by which they outlast their operations.
    sure_share: float = 1.0
    trusts_clocks: bool = False
    has_transfers: bool = False
    merged: int = 1  # how many of the job's steps each entry of `steps` stands for

    @cached_property
    def usual(self) -> list[float]:
        """The wait of a rank that is not late, in each step."""
        return list(map(median_high, zip(*self.waits.values(), strict=True)))
