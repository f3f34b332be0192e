"""A torchrun that has started no rank."""

from __future__ import annotations

from hangscope.analyzers.cause import Cause
from hangscope.analyzers.graph import WaitGraph
from hangscope.analyzers.thread import ThreadNode

_AGENT = "/torch/distributed/elastic/rendezvous/"


def explain_waiting_launcher(thread: ThreadNode, graph: WaitGraph) -> Cause | None:
    """torchrun starts no rank until all its nodes have met."""
    if (
        thread.job.ranks
        or thread.job.has_logged("not met")
        or thread.motion.is_work
        or not any(_AGENT in f.file for f in thread.frames)
    ):
        return None
    return Cause(
        "rendezvous-incomplete",
        "possible",
        [thread],
        lambda culprits, _: f"torchrun ({culprits}) waits for its other nodes",
        help=["start it on as many nodes as --nnodes says, each with the same address and port"],
        status="inconclusive",  # they may be late, and torchrun has a timeout of its own
    )
