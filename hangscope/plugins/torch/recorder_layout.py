"""How this build of torch lays out a Flight Recorder's entries.

The order of their fields has held since torch 2.5, while some were added or widened. No version
is trusted to say which: each way is tried, and one is taken only if real entries bear it out.
"""

from __future__ import annotations

import contextlib
import re
import struct
from dataclasses import dataclass
from functools import cached_property
from itertools import islice, product

from hangscope.memory.cpp import STRING_SIZES, Struct
from hangscope.memory.reader import Memory, Unreadable
from hangscope.plugins.torch.flight_recorder import Entry

_NAME = re.compile(r"\w+:\w*( \d+(->|<-)\d+)?", re.ASCII)
_TIMES = range(10**18, 4 * 10**18)  # nanoseconds since 1970
_DTYPES = """Byte Char Short Int Long Half Float Double ComplexHalf ComplexFloat ComplexDouble Bool
QInt8 QUInt8 QInt32 BFloat16 QUInt4x2 QUInt2x4 Bits1x8 Bits2x4 Bits4x2 Bits8 Bits16 Float8_e5m2
Float8_e4m3fn Float8_e5m2fnuz Float8_e4m3fnuz UInt16 UInt32 UInt64""".split()  # noqa: SIM905


@dataclass(frozen=True)
class EntryLayout:
    string: int  # the size of a std::string
    has_epoch: bool
    dimension: str  # the format of a tensor's number of dimensions
    has_thread: bool

    @cached_property
    def at(self) -> dict[str, int]:
        """Each field's offset, and the entry's size as `end`."""
        dimensions = 16 + 4 * struct.calcsize(self.dimension)
        sizes = {
            **{"id": 8, "epoch": 8 * self.has_epoch, "group id": 8},
            **{"description": self.string, "group": self.string},  # a tuple lies backwards
            **{"collective": 8, "transfer": 8, "operation": 8, "name": self.string},
            **{"traceback": 16, "events": 16, "created": 8, "timeout": 8, "is transfer": 16},
            **{"started": 16, "completed": 16},
            **{"input ranks": dimensions, "input types": 24},
            **{"output ranks": dimensions, "output types": 24, "sizes": 80},
            **{"thread": (8 + self.string) * self.has_thread, "retired": 8, "end": 0},
        }
        offsets, offset = {}, 0
        for name, size in sizes.items():
            offsets[name], offset = offset, offset + size
        return offsets

    @property
    def size(self) -> int:
        return self.at["end"]

    def read(self, raw: Struct) -> Entry:
        """Decode an entry. Raise Unreadable if any part of it does not fit this layout."""
        at = self.at
        name, created = raw.string(at["name"], self.string), raw.number(at["created"])
        inputs, outputs = (
            raw.small_vector(at[f"{side} ranks"], self.dimension) for side in ("input", "output")
        )
        types, output_types = (raw.vector(at[f"{side} types"]) for side in ("input", "output"))
        sizes = raw.small_vector(at["sizes"], "q")
        is_whole = (len(types), len(output_types)) == (len(inputs), len(outputs))
        is_whole &= sum(inputs + outputs) == len(sizes) and min(inputs + outputs, default=0) >= 0
        if not (is_whole and _NAME.fullmatch(name) and created in _TIMES):
            raise Unreadable
        if self.has_thread:
            raw.string(at["thread"] + 8, self.string)
        flat, completed = iter(sizes), raw.optional(at["completed"])
        is_started = raw.optional(at["started"]) is not None
        return Entry(
            process_group=[raw.string(at[part], self.string) for part in ("group", "description")],
            profiling_name=name,
            collective_seq_id=raw.number(at["collective"]),
            p2p_seq_id=raw.number(at["transfer"]),
            is_p2p=raw.flag(at["is transfer"]),
            input_sizes=[list(islice(flat, rank)) for rank in inputs],
            output_sizes=[list(islice(flat, rank)) for rank in outputs],
            input_dtypes=list(map(_dtype, types)),
            output_dtypes=list(map(_dtype, output_types)),
            state="completed" if completed else "started" if is_started else "scheduled",
            retired=raw.flag(at["retired"]),
            record_id=raw.number(at["id"]),
            pg_id=raw.number(at["group id"]),
            time_created_ns=created,
            time_discovered_completed_ns=completed,
            duration_ms=struct.unpack_from("=f", raw.data, at["is transfer"] + 4)[0]
            if raw.flag(at["is transfer"] + 8)
            else None,
        )


def _dtype(code: int) -> str:
    return _DTYPES[code] if code < len(_DTYPES) else f"dtype {code}"


_LAYOUTS = [EntryLayout(*way) for way in product(STRING_SIZES, (True, False), "qi", (True, False))]


def layout_of(memory: Memory, entries: range) -> EntryLayout | None:
    """Return the layout that decodes the entries at these addresses, or None.

    One entry may be half written, so it is enough if two of the three that are tried decode.
    """
    for layout in (layout for layout in _LAYOUTS if len(entries) % layout.size == 0):
        starts, sound = entries[:: layout.size], 0
        tried = {starts[0], starts[len(starts) // 2], starts[-1]}
        for start in tried:
            with contextlib.suppress(Unreadable):
                layout.read(Struct(memory, start, memory.read(start, layout.size)))
                sound += 1
        if sound >= min(len(tried), 2):
            return layout
    return None
