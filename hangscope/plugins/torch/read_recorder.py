"""Reading torch's Flight Recorders out of a rank's memory, with no pause and no code run in it.

A recorder is found by its shape, so a stripped library does as well as any. Its lock is not taken:
entries are kept only while their ids run on without a break.
"""

from __future__ import annotations

import contextlib
import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

from hangscope.memory.cpp import Struct
from hangscope.memory.frames import Code
from hangscope.memory.objects import Interpreter
from hangscope.memory.reader import UNEXPECTED, Memory, Unreadable, looks_like_pointer
from hangscope.model.capture import Frame
from hangscope.plugins.torch.flight_recorder import Entry
from hangscope.plugins.torch.recorder_layout import EntryLayout, layout_of

_LIBRARIES = {"gloo": ["libtorch_cpu.so"], "nccl": ["libtorch_cuda.so", "libtorch_hip.so"]}
_HEAD_WORDS, _HOOK_WORDS = 16, 24
_LARGEST_RING, _MOST_READ = 1 << 24, 20_000  # entries
_DEEPEST_STACK = 200

# Where a build keeps the pointer to its recorder, by its name and the size of its statics.
_offsets: dict[tuple[str, int], int] = {}
_search_lock = threading.Lock()


class _Head(NamedTuple):
    entries: range  # their addresses
    capacity: int
    next: int  # the index to be written
    total: int  # of all that were ever made


def _head(memory: Memory, address: int) -> _Head | None:
    """Read a recorder's header at `address`, or return None if what is there is not one.

    It holds two flags, a mutex whose size depends on the processor, the ring, and three counts.
    """
    words = memory.words_or_none(address, _HEAD_WORDS)
    if not words or words[0] & 0xFEFF != 1:
        return None
    for index in range(2, _HEAD_WORDS - 6):
        start, stop, limit, capacity, following, count = words[index : index + 6]
        is_ring = looks_like_pointer(start) and start < stop <= limit < start + (1 << 34)
        if is_ring and following <= capacity < _LARGEST_RING:
            return _Head(range(start, stop), capacity, following, count)
    return None


class Recorder:
    def __init__(self, python: Interpreter, address: int, layout: EntryLayout) -> None:
        self._python, self._address, self._layout = python, address, layout
        self._tracebacks: dict[int, int] = {}  # by entry, of the latest reading
        # With NCCL_BLOCKING_WAIT, torch's watchdog is given no work, and so retires nothing.
        self.is_blocking = False

    def entries(self, history: int | None) -> list[Entry]:
        """Read each group's last entry, and `history` on each side of its first unfinished one.

        If `history` is None, read all entries.
        """
        raws = self._raw_entries()
        entries = self._read(raws if history is None else list(self._needed(raws, history)))
        for entry in entries[:-1] if self.is_blocking else ():
            entry.retired = True
        return entries

    def latest_entries(self, count: int, known: Mapping[int, Entry]) -> list[Entry]:
        """Return the latest `count` entries, reusing the retired ones in `known` (by id)."""
        raws = self._raw_entries()[-count:]
        old = {n: e for raw in raws if (e := known.get(n := raw.number(0))) and e.retired}
        return [*old.values(), *self._read([raw for raw in raws if raw.number(0) not in old])]

    def issue_times(self, count: int) -> list[float]:
        at = self._layout.at["created"]
        return [raw.number(at) / 1e9 for raw in self._raw_entries()[-count:]]

    def newest(self, memory: Memory) -> tuple[int, bool]:
        """Return the newest entry's id, and whether it is retired.

        Another thread may call this, with a `memory` of its own.
        """
        if (head := _head(memory, self._address)) is None:
            raise Unreadable
        starts = head.entries[:: self._layout.size]
        start = starts[min(head.next, len(starts)) - 1]
        return memory.word(start), memory.read(start + self._layout.at["retired"], 1) == b"\1"

    def _read(self, chosen: Sequence[Struct]) -> list[Entry]:
        entries, self._tracebacks = [], {}
        for raw in chosen:
            with contextlib.suppress(Unreadable):  # it has been overwritten since
                entries.append(entry := self._layout.read(raw))
                self._tracebacks[entry.record_id] = raw.number(self._layout.at["traceback"])
        return sorted(entries, key=lambda entry: entry.record_id)

    def _raw_entries(self) -> list[Struct]:
        """Return the ring's latest run of consecutive entries, undecoded and oldest first."""
        memory, size = self._python.memory, self._layout.size
        if (head := _head(memory, self._address)) is None:
            raise Unreadable
        starts = head.entries[::size]
        # `next` moves on before the entry is written, and the count after that.
        older, newer = starts[head.next :], starts[: head.next]
        newer = newer[-_MOST_READ:]
        older = older[max(0, len(older) + len(newer) - _MOST_READ) :]
        raws: list[Struct] = []
        for part in filter(None, (older, newer)):
            data = memory.read(part[0], len(part) * size)
            raws += (Struct(memory, a, data[a - part[0] : a - part[0] + size]) for a in part)
        kept: list[Struct] = []
        for raw in reversed(raws):
            if raw.number(0) == head.total - 1 - len(kept):
                kept.append(raw)
            elif kept or raw is not raws[-1]:
                break
        return kept[::-1]

    def _needed(self, raws: list[Struct], history: int) -> Iterator[Struct]:
        at = self._layout.at
        numbers, retired = slice(at["collective"], at["operation"]), at["retired"]
        groups: dict[int, list[Struct]] = defaultdict(list)
        for raw in raws:
            groups[raw.number(at["group id"])].append(raw)
        for own in groups.values():
            # Of a batch, which shares its numbers, only the last entry is ever retired.
            batches = [list(same) for _, same in groupby(own, lambda raw: raw.data[numbers])]
            are_done = [self.is_blocking or batch[-1].data[retired] for batch in batches]
            done = [i for i, is_done in enumerate(are_done) if is_done]
            pending = [i for i, is_done in enumerate(are_done) if not is_done]
            for index in {*done[-history:], *pending[:history], len(batches) - 1}:
                yield from batches[index][-4 * history :]

    def stack_of(self, entry: Entry, known: dict[bytes, Frame]) -> list[Frame]:
        """The Python frames that issued it, outermost first. `known` is a cache."""
        python, frames = self._python, []
        with contextlib.suppress(Unreadable):
            address = self._tracebacks[entry.record_id]
            listed = Struct(python.memory, address, python.memory.read(address, 32)).vector(8)
            for start in range(0, min(len(listed), 16 * _DEEPEST_STACK), 16):
                if (key := listed[start : start + 12]) not in known:
                    pair = Struct(python.memory, 0, key)
                    if python.type_name(code := pair.number(0)) != "code":
                        raise Unreadable
                    known[key] = Code(python, python.layout, code).frame_at(pair.number(8, "i"))
                frames.append(known[key])
            return frames[::-1]
        return []


def _recorder_at(python: Interpreter, address: int) -> Recorder | None:
    head = _head(python.memory, address)
    layout = layout_of(python.memory, head.entries) if head else None
    return Recorder(python, address, layout) if layout else None


def hooked_recorders(python: Interpreter) -> dict[int, Recorder]:
    """Return, by address, the recorders of the hook that each group has since torch 2.15."""
    found: dict[int, Recorder] = {}
    with contextlib.suppress(*UNEXPECTED):
        memory, world = python.memory, python.module("torch.distributed.distributed_c10d")["_world"]
        for _, hook in python.items(python.attributes(world)["_pg_flight_recorder_hooks"]):
            fields = memory.words_or_none(memory.word(hook + 16), _HOOK_WORDS)
            # With several backends, each one's lies in a node of a map.
            inner = [word for field in fields for word in memory.words_or_none(field, 12)]
            for address in {*fields, *inner} - found.keys():
                if recorder := _recorder_at(python, address):
                    found[address] = recorder
    return found


def own_recorder(python: Interpreter, backend: str, *, may_search: bool) -> Recorder | None:
    """Return the recorder that a backend keeps itself, or None if it is not found or is empty."""
    memory = python.memory
    library = next((name for name in _LIBRARIES[backend] if name in memory.libraries), "")
    statics = memory.statics(library)
    with _search_lock, contextlib.suppress(Unreadable):
        offset = _offsets.get(build := (library, len(statics)))
        if offset is not None:
            return _recorder_at(python, memory.word(statics[offset]))
        if not (may_search and statics):
            return None
        words = memoryview(memory.read(statics.start, 8 * len(statics))).cast("Q")
        own = range(memory.libraries[library].base, statics.stop)  # a recorder is on the heap
        for address in filter(looks_like_pointer, set(words)):
            if address not in own and (recorder := _recorder_at(python, address)):
                _offsets[build] = words.tolist().index(address)
                return recorder
    return None
