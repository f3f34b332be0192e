"""What the wait graph is made of."""

from __future__ import annotations

from hangscope.analyzers import liveness


class Node:
    """Anything that waits, or is waited for. A plug-in may add kinds of its own."""

    def own_state(self, wait: Wait | None) -> liveness.State:
        """Return the state that the node's own samples show, before its `wait` is followed."""
        raise NotImplementedError


Wait = liveness.Wait[Node]
