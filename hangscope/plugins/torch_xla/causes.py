"""torch_xla's replicas, which are threads of one process: their batches, and their one group."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace

from hangscope import frames as known
from hangscope.analyzers.graph import WaitGraph
from hangscope.analyzers.job import Job
from hangscope.analyzers.label import Label
from hangscope.analyzers.liveness import Basis, State
from hangscope.analyzers.node import Wait
from hangscope.analyzers.obstacle import Obstacle, Weight
from hangscope.analyzers.thread import ThreadNode
from hangscope.model.capture import Process
from hangscope.plugins.jax.facts import ACCELERATOR
from hangscope.plugins.torch.facts import C10D
from hangscope.plugins.torch_xla.facts import XLA_LOADER, XLA_NEXT_BATCH, XLA_REPLICA

_PATCH = "add `import torch_xla.experimental.pjrt_backend` at the top of the script"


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


def _replicas(job: Job, process: Process) -> int:
    """Count the replica threads of a process that share one default group.

    In a live process, one that has ended, perhaps over this very fault, counts too.
    """
    if devices := process.fact(ACCELERATOR):
        return 0 if devices.has_group_per_thread else devices.replicas
    if not process.origins or len(process.threads) < 2:
        return 0
    return sum(bool(XLA_REPLICA.find(thread.frames)) for thread in job.threads(process))


def _in_c10d(job: Job, process: Process) -> list[ThreadNode]:
    return [
        thread
        for thread in job.threads(process)
        if thread.is_in(C10D) and not (thread.motion.is_work or thread.has_moved)
    ]


def shared_group(job: Job, graph: WaitGraph) -> Iterator[Obstacle]:
    if found := _explain_shared_group(job, graph):
        yield replace(found, holds_up=found.suspects)


def _explain_shared_group(job: Job, graph: WaitGraph) -> Obstacle | None:
    stuck = {
        thread: count
        for process in job.capture.processes
        if (count := _replicas(job, process)) > 1
        for thread in _in_c10d(job, process)
    }
    if not stuck:
        return None
    first, count = next(iter(stuck.items()))
    call = C10D.find(known.blocking_frames(first.frames))
    assert call
    evidence = [f"{count} replicas are threads of one process, which has one default group"]
    if any(XLA_LOADER.find(thread.frames) for thread in stuck):
        evidence.append("a DataLoader over a DataPipe makes a group, to share its seed")
    label = Label(
        "xla-threads-share-group",
        f"torch_xla's replica threads share torch.distributed, and hang in {call.function}",
        evidence=evidence,
        help=[_fix(first.process.versions.get("torch_xla", ""))],
    )
    return Obstacle(
        State.STUCK,
        Basis.GUESSED if first.process.origins else Basis.INFERRED,
        label,
        [thread for thread in stuck if thread in graph.waiters] or list(stuck),
        weight=Weight.SETUP,
    )


def _fix(version: str) -> str:
    """Return the advice for this version of torch_xla.

    The module that patches torch.distributed on TPU v2 and v3 is there from 2.0 to 2.9.
    """
    numbers = tuple(map(int, re.findall(r"\d+", version)[:2]))
    if numbers and numbers < (2, 0):
        return "upgrade to torch_xla 2.1 or later, and " + _PATCH
    if numbers == (2, 0):
        return f"{_PATCH}, and pass init_method='pjrt://'"
    return f"{_PATCH}, which gives each thread its own groups on TPU v2 and v3"
