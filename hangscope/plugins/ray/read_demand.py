"""What waits to be placed, from the status that Ray's monitor logs every five seconds."""

from __future__ import annotations

import contextlib
import os
import re
import time

from hangscope.plugins.ray.facts import RayDemand

_TAIL, _OLDEST = 1 << 16, 15.0
_STATUS = "Autoscaler status"
_USAGE = re.compile(r"^ ([\d.]+)/([\d.]+) ([\w:-]+)", re.MULTILINE)
_DEMAND = re.compile(r"^ (\{.*): \d+\+ pending (tasks|placement)", re.MULTILINE)
_BUNDLE = re.compile(r"\{([^}]*)\}(?: \* (\d+))?")
_AMOUNT = re.compile(r"'([\w:.-]{1,40})': (\d+(?:\.\d+)?)")
_STARTING = re.compile(r"^Pending:\n (?!\(no pending)", re.MULTILINE)


def read_demand(session: str) -> RayDemand | None:
    """Only the head node has that log."""
    with contextlib.suppress(OSError), open(f"{session}/logs/monitor.log", "rb") as log:
        status = os.fstat(log.fileno())
        log.seek(max(0, status.st_size - _TAIL))
        if time.time() - status.st_mtime < _OLDEST:
            return parse_status(log.read().decode(errors="replace").rpartition(_STATUS)[2])
    return None


def parse_status(text: str) -> RayDemand:
    demand = RayDemand(is_growing=_STARTING.search(text) is not None)
    for used, total, name in _USAGE.findall(text):
        demand.used[name], demand.total[name] = float(used), float(total)
    for shapes, kind in _DEMAND.findall(text):
        amounts: dict[str, float] = {}
        for bundle, count in _BUNDLE.findall(shapes):
            for name, amount in _AMOUNT.findall(bundle):
                amounts[name] = amounts.get(name, 0) + float(amount) * int(count or 1)
        (demand.requests if kind == "tasks" else demand.groups).append(amounts)
    return demand
