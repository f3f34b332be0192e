"""How a process that uses ZeroMQ is known, and what is saved of it."""

from __future__ import annotations

from hangscope.model.capture import Thread
from hangscope.model.facts import FactKind

ZEROMQ_PEERS = FactKind("zeromq_peers", list[int])  # the pids to which it is connected


def is_zeromq_thread(thread: Thread) -> bool:
    """Return whether this is one of the I/O threads on which libzmq keeps all connections."""
    return thread.name.startswith("ZMQbg/IO")
