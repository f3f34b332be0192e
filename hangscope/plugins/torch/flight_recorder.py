"""The entries of torch's Flight Recorder, which logs each rank's latest collectives."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache
from itertools import groupby

import msgspec

from hangscope.model.capture import Operation

KEPT_PER_GROUP = 32  # of those that are done, and again of those that are not
_MOST_TENSORS = 8
_UNEVEN = ("all_gather", "all_to_all")  # whose inputs may rightly differ from rank to rank
_NAME = re.compile(r"(?:\w+:)?_*([A-Za-z_]*)(?: (\d+)(?:->|<-)(\d+))?")
# torch 2.3 to 2.16: how a name begins, and the operation that it is.
_OPERATIONS = {
    "all_reduce_barrier": "barrier",
    "allreduce": "all_reduce",
    "allgather": "all_gather",
    "alltoall": "all_to_all",
    **{
        name: name
        for name in (
            *("all_reduce", "all_gather", "all_to_all", "reduce_scatter", "reduce", "broadcast"),
            *("barrier", "gather", "scatter", "send", "recv"),
        )
    },
}


class Entry(msgspec.Struct, gc=False):
    process_group: list[str] = []  # its name and description
    profiling_name: str = ""
    collective_seq_id: int = 0
    is_p2p: bool = False
    input_sizes: list[list[int]] = []
    input_dtypes: list[str] = []
    output_sizes: list[list[int]] = []
    output_dtypes: list[str] = []
    state: str = ""  # always "scheduled" for gloo
    retired: bool = False
    record_id: int = 0
    pg_id: int = 0  # local to the rank
    p2p_seq_id: int = 0
    time_created_ns: int = 0
    time_discovered_completed_ns: int | None = None
    duration_ms: float | None = None  # only with TORCH_NCCL_ENABLE_TIMING

    @property
    def is_done(self) -> bool:
        return self.retired or self.state == "completed"


class Dump(msgspec.Struct):
    entries: list[Entry] = []

    def trimmed(self, history: int = KEPT_PER_GROUP) -> Dump:
        """Return a dump with each group's latest done entries, earliest pending ones, and last.

        It keeps up to `history` of the done ones, and as many of the pending.
        """
        kept: list[Entry] = []
        for entries in map(settle_batches, by_group(self.entries).values()):
            done = [i for i, entry in enumerate(entries) if entry.is_done][-history:]
            pending = [i for i, entry in enumerate(entries) if not entry.is_done][:history]
            kept += [entries[i] for i in sorted({*done, *pending, len(entries) - 1})]
        return Dump(kept)


def settle_batches(entries: list[Entry]) -> list[Entry]:
    """Give the parts of each batch the state of the `coalesced` entry that follows them.

    torch never marks the parts as done. A batch of transfers keeps its parts, since they name the
    peers. A batch of collectives becomes one collective.
    """
    settled: list[Entry] = []
    for _, same in groupby(entries, key=lambda entry: (entry.collective_seq_id, entry.p2p_seq_id)):
        *parts, last = same
        if parts and last.profiling_name.endswith(":coalesced"):
            for part in parts:
                part.state, part.retired = last.state, last.retired
                part.time_discovered_completed_ns = last.time_discovered_completed_ns
                part.duration_ms = last.duration_ms
            settled += [part for part in parts if part.is_p2p] or [last]
        else:
            settled += [*parts, last]
    return settled


def by_group(entries: Iterable[Entry]) -> dict[str, list[Entry]]:
    groups = defaultdict(list)
    for entry in entries:
        if entry.process_group:
            groups[entry.process_group[0]].append(entry)
    return groups


def operations(dumps: Iterable[Dump]) -> dict[str, list[Operation]]:
    """Return the operations by group name. If two backends share a group, the later dump wins."""
    return {
        name: [operation(entry) for entry in entries]
        for dump in dumps
        for name, entries in by_group(dump.entries).items()
    }


def description_of(name: str, description: str = "") -> str:
    """Return the name that the job gave a group, unless torch has made it up."""
    return "" if description in ("undefined", "default_pg", name) else description


def operation_named(name: str) -> str:
    """Normalise an operation's name: `_allgather_base` and `ALLGATHER` become `all_gather`."""
    name = name.lower().lstrip("_")
    return next((op for start, op in _OPERATIONS.items() if name.startswith(start)), name)


def _few(sizes: list[list[int]]) -> list[list[int]]:
    """Shorten a list of tensor sizes by merging the last ones, so that all elements still count."""
    if len(sizes) <= _MOST_TENSORS:
        return sizes
    return [*sizes[: _MOST_TENSORS - 1], [sum(map(math.prod, sizes[_MOST_TENSORS - 1 :]))]]


@lru_cache(maxsize=1024)
def name_and_peer(profiling_name: str) -> tuple[str, int | None]:
    match = _NAME.match(profiling_name)
    assert match  # every part of it is optional
    return operation_named(match[1]), int(match[3]) if match[3] else None


def operation(entry: Entry) -> Operation:
    name, peer = name_and_peer(entry.profiling_name)
    return Operation(
        number=entry.collective_seq_id,
        name="transfer" if entry.is_p2p and name not in ("send", "recv") else name,
        sizes=_few(entry.input_sizes or entry.output_sizes),
        dtypes=(entry.input_dtypes or entry.output_dtypes)[:_MOST_TENSORS],
        results=sum(map(math.prod, entry.output_sizes)) if name in _UNEVEN else 0,
        is_done=entry.is_done,
        peer=peer,
        place=entry.record_id,
        issued_at=entry.time_created_ns,
        completed_at=entry.time_discovered_completed_ns or 0,
        transfer=entry.p2p_seq_id if entry.is_p2p else 0,
        has_started=entry.state == "started",
    )


def close_passed(entries: list[Entry]) -> None:
    """Mark as retired each collective that a later, finished one of its group has passed.

    A group's collectives end in order, but one in a CUDA graph is recorded and never retired.
    """
    if entries[-1].profiling_name.startswith("gloo"):  # which runs several at once
        return
    last = max((e.collective_seq_id for e in entries if e.is_done and not e.is_p2p), default=0)
    for entry in entries:
        entry.retired |= not entry.is_p2p and entry.collective_seq_id < last
