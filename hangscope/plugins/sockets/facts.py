"""What is saved of a process that uses ZeroMQ."""

from __future__ import annotations

from hangscope.model.facts import FactKind

ZEROMQ_PEERS = FactKind("zeromq_peers", list[int])  # the pids to which it is connected
