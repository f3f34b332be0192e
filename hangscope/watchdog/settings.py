"""How a job is to be watched."""

from __future__ import annotations

from typing import Literal

from msgspec import Struct

OnStall = Literal["report", "kill", "restart"]


class Settings(Struct, frozen=True):
    timeout: float = 120.0
    on_stall: OnStall = "report"
    out: str = "hangscope-incidents"
    notify: list[str] = []
    keep: int = 20
    grace: float = 10.0
    kill_after: float | None = None
    notify_recovery: list[str] = []
