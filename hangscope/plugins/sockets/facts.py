"""How a process that uses ZeroMQ is known, and what is saved of it."""

from __future__ import annotations

from hangscope.model.capture import Thread
from hangscope.model.facts import FactKind

ZEROMQ_PEERS = FactKind("zeromq_peers", list[int])  # the pids to which it is connected


def is_zeromq_thread(thread: Thread) -> bool:
    """libzmq keeps all connections on threads of its own."""
    return thread.name.startswith("ZMQbg/IO")
