"""A torch_xla replica that asks for a batch waits for the thread that reads its DataLoader."""

from __future__ import annotations

from hangscope.analyzers.node import Wait
from hangscope.analyzers.thread import ThreadNode
from hangscope.plugins.torch_xla.facts import XLA_LOADER, XLA_NEXT_BATCH


def xla_batch_wait(thread: ThreadNode) -> Wait | None:
    if (asking := XLA_NEXT_BATCH.find(thread.stack.library)) is None:
        return None
    # A stack dump does not say whose loader a thread reads, and then it may be any.
    loader = asking.locals.get("loader")
    readers = [
        other
        for other in thread.siblings
        if (reading := XLA_LOADER.find(other.frames)) and reading.locals.get("loader") == loader
    ]
    reason = "next batch from its loader thread"
    return Wait(readers, reason, needs_all=loader is not None) if readers else None
