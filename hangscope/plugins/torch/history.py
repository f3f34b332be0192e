"""From a Flight Recorder's entries to the times by which ranks are compared."""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Sequence

from hangscope.frames import user_frames
from hangscope.model.capture import Frame
from hangscope.model.timing import ROW, History, Line, OperationKind
from hangscope.plugins.torch.facts import C10D
from hangscope.plugins.torch.flight_recorder import Entry, by_group, name_and_peer, settle_batches

FEWEST = 4
_WATCHDOG_SECONDS = 0.1  # between two of torch's checks of what has completed
_MOST_KINDS = 1 << 16


def history_length(world_size: int) -> int:
    """Return how many operations to keep for each rank, which is fewer in a larger job.

    Comparing the ranks takes time in proportion to both.
    """
    return min(max(100_000 // max(world_size, 1), 200), 2000)


def history_of(
    entries: Sequence[Entry],
    stack_of: Callable[[Entry], list[Frame]],
    now: float | None,
    lag: float = _WATCHDOG_SECONDS,
) -> History | None:
    """Pack a recorder's entries into a History, or return None if they are too few or untimed.

    `now` is when they were read, by their own clock.
    """
    settled = [entry for own in by_group(entries).values() for entry in settle_batches(own)]
    settled.sort(key=lambda entry: entry.time_created_ns)
    if len(settled) < FEWEST or not (last := settled[-1].time_created_ns):
        return None
    kinds: dict[OperationKind, int] = {}
    known: dict[tuple[str, str, str, int], int] = {}
    rows, stacks = [], []
    for entry in settled[-_MOST_KINDS:]:
        stacks.append(stack := stack_of(entry))  # kept, so that its id stays its own
        sizes = str(entry.input_sizes)
        if (key := (entry.process_group[0], entry.profiling_name, sizes, id(stack))) not in known:
            known[key] = kinds.setdefault(_kind(entry, sizes, stack), len(kinds))
        completed, duration = entry.time_discovered_completed_ns, entry.duration_ms
        rows.append(
            ROW.pack(
                known[key],
                entry.collective_seq_id & 0xFFFFFFFF,
                (entry.time_created_ns - last) / 1e9,
                (completed - last) / 1e9 if completed else math.nan,
                math.nan if duration is None else duration / 1000,
            )
        )
    idle = None if now is None else round(now - last / 1e9, 3)
    return History(list(kinds), b"".join(rows), last / 1e9, idle, lag)


def _kind(entry: Entry, sizes: str, stack: list[Frame]) -> OperationKind:
    name, peer = name_and_peer(entry.profiling_name)
    own = user_frames(stack)
    callers = [(frame.file.rpartition("/")[2], frame.line) for frame in own]
    # Batches may differ in size from step to step, and buckets do not.
    is_bucket = name == "all_reduce" and not C10D.find(stack)
    return OperationKind(
        entry.process_group[0],
        "transfer" if entry.is_p2p and name not in ("send", "recv") else name,
        peer,
        zlib.crc32(ascii((callers, sizes * is_bucket)).encode()),
        Line(own[-1].file, own[-1].line, own[-1].function) if own else None,
        is_bucket and (bool(stack) or "gloo" not in entry.profiling_name),
    )
