"""What a capture may ask of the watchdog's agent, where one runs inside the job."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Protocol

from hangscope.collectors.spy_format import SpyThread
from hangscope.model.capture import Operation
from hangscope.plugins.torch.read import TorchWorld
from hangscope.system.procfs import ThreadLook

AGENT_FILE = "/_hangscope_agent.py"


class AgentClient(Protocol):
    def world(self, pid: int) -> TorchWorld | None:
        """Return the rank and groups that the agent reported, for when memory cannot be read."""

    def operations(self, pid: int) -> dict[str, list[Operation]]:
        """Return the process's latest collectives, by group name."""

    def stacks(self, pid: int, threads: Mapping[int, ThreadLook]) -> list[SpyThread] | None:
        """Ask the agent for the Python stacks of a process that py-spy cannot read."""
