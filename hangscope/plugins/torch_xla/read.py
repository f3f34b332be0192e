"""Giving each of torch_xla's threads its rank."""

from __future__ import annotations

from collections.abc import Collection

from hangscope.memory.reader import UNEXPECTED
from hangscope.model.capture import Frame, Thread
from hangscope.plugins.jax.facts import update_accelerator
from hangscope.plugins.plugin import Readers
from hangscope.plugins.sample import LiveProcess
from hangscope.plugins.torch_xla.facts import (
    XLA_LOADER,
    XLA_NEXT_BATCH,
    XLA_REPLICA,
    XLA_REPLICAS,
    XLA_SPAWNED,
)


def note_replicas(process: LiveProcess) -> None:
    """Give each replica its rank, and note whether each has process groups of its own."""
    replicas = _number_replicas(process.threads)
    update_accelerator(process, replicas=replicas, has_group_per_thread=False)
    if replicas > 1 and (python := process.interpreter):
        world = python.module("torch.distributed.distributed_c10d")["_world"]
        is_patched = python.type_name(world) == "ThreadLocalWorld"
        update_accelerator(process, has_group_per_thread=is_patched)


def _number_replicas(threads: Collection[Thread]) -> int:
    """Set the rank of each replica's thread, and return how many the process started.

    A lone replica gets no rank apart from its process's.
    """
    starters = (XLA_REPLICAS.find(thread.frames) for thread in threads)
    starter = next(filter(None, starters), None)
    count = (starter.integer("num_threads") if starter else None) or 0
    loaders = {}
    for thread in threads:
        thread.rank = thread.owner_rank = None
        if starter and count > 1 and XLA_REPLICA.find(thread.frames):
            thread.rank = _ordinal(thread, (starter.integer("local_rank") or 0) * count)
            if waiting := XLA_NEXT_BATCH.find(thread.frames):
                loaders[waiting.locals.get("loader")] = thread.rank
    for thread in threads if loaders else ():
        if loading := XLA_LOADER.find(thread.frames):
            thread.owner_rank = loaders.get(loading.locals.get("loader", ""))
    return count


def _ordinal(thread: Thread, first: int) -> int:
    """Return the ordinal passed to a replica's function, or `first` plus its place in the pool."""
    told = (frame.integer("ordinal") for frame in _callees(thread.frames))
    place = thread.name.rpartition("_")[2]
    return next((n for n in told if n is not None), first + int(place if place.isdecimal() else 0))


def _callees(frames: list[Frame]) -> list[Frame]:
    pairs = zip(frames, frames[1:], strict=False)
    return [callee for caller, callee in pairs if XLA_SPAWNED.matches(caller)]


READERS = Readers(after_stacks=[note_replicas], ignored_errors=UNEXPECTED)
