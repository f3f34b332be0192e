"""A rank's latest operations, from all its Flight Recorders."""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Collection

from hangscope.frames import user_frames
from hangscope.memory.objects import Interpreter
from hangscope.memory.reader import Unreadable
from hangscope.model.capture import Frame, Gap, Group, Operation
from hangscope.plugins.torch.flight_recorder import Dump, Entry, by_group, close_passed, operation
from hangscope.plugins.torch.read_recorder import Recorder, hooked_recorders, own_recorder

HISTORY = 16  # for each group, of those that are done, and again of those that are not
_WHOLE_STACKS = 2  # of a group's unfinished operations; the others keep one frame
_MOST_SEARCHES = 2

_OFF = Gap(
    "no Flight Recorder was found in its memory, so its NCCL operations are not known",
    "start the job with TORCH_FR_BUFFER_SIZE=2000 (TORCH_NCCL_TRACE_BUFFER_SIZE before torch 2.8); "
    "if that is set, upgrade hangscope",
)


class OperationReader:
    """Reads one process's operations at each sample, and remembers the recorders it found."""

    def __init__(self, python: Interpreter) -> None:
        self._python = python
        self._own: dict[str, Recorder] = {}
        self._hooked: dict[int, Recorder] = {}
        self._searches = dict.fromkeys(("gloo", "nccl"), 0)
        self._frames: dict[bytes, Frame] = {}
        self.found: list[Recorder] = []

    def recorders(self, groups: Collection[Group]) -> list[Recorder]:
        self._hooked = hooked_recorders(self._python) | self._hooked
        for backend, searches in self._searches.items():
            users = [group for group in groups if backend in group.backend]
            if users and backend not in self._own:
                may_search = searches < _MOST_SEARCHES and any(g.count != 0 for g in users)
                self._searches[backend] += may_search
                may_search &= not self._hooked
                if found := own_recorder(self._python, backend, may_search=may_search):
                    self._own[backend] = found
        own = [] if self._hooked else [self._own[b] for b in self._searches if b in self._own]
        return [*own, *self._hooked.values()]

    def read(self, groups: Collection[Group]) -> dict[str, list[Operation]]:
        """Return the latest operations by group name."""
        found: dict[str, list[Operation]] = {}
        self.found = self.recorders(groups)
        for recorder in self.found:
            with contextlib.suppress(Unreadable):
                for name, entries in by_group(recorder.entries(HISTORY)).items():
                    # A hook numbers all of a group's backends together. Otherwise each counts
                    # for itself, and the last, NCCL, is the one that trains.
                    earlier = found.get(name, []) if self._hooked else []
                    made = [*earlier, *self._operations(recorder, entries)]
                    found[name] = sorted(made, key=lambda op: op.place)
        return found

    def _operations(self, recorder: Recorder, entries: list[Entry]) -> list[Operation]:
        close_passed(entries)
        operations, unfinished = [], 0
        for entry in Dump(entries).trimmed(4 * HISTORY).entries:
            made, stack = operation(entry), recorder.stack_of(entry, self._frames)
            own = user_frames(stack)
            unfinished += not made.is_done
            is_whole = not made.is_done and unfinished <= _WHOLE_STACKS
            made.frames = stack if is_whole else own[-1:]
            lines = [(frame.file.rpartition("/")[2], frame.line) for frame in own]
            made.path = zlib.crc32(ascii(lines).encode()) | 1
            made.place = entry.time_created_ns  # ids are each recorder's own
            operations.append(made)
        return operations


def recorder_gaps(groups: Collection[Group]) -> list[Gap]:
    users = [group for group in groups if "nccl" in group.backend and len(group.ranks) > 1]
    has_issued = any(group.count for group in users) or all(g.count is None for g in users)
    is_blind = bool(users) and has_issued and not any(group.is_recorded for group in users)
    return [_OFF] if is_blind else []
