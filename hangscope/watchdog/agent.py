"""Imports the agent's module, so that a process never has two copies of it."""

from __future__ import annotations

import sys

TYPE_CHECKING = False
# Under `hangscope run` it is loaded already, under its own name.
if TYPE_CHECKING or "_hangscope_agent" not in sys.modules:
    from hangscope.watchdog.boot import _hangscope_agent as agent
else:
    agent = sys.modules["_hangscope_agent"]

__all__ = ["agent"]
