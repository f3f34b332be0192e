"""A rank's latest operations, from all its Flight Recorders."""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Collection

from hangscope.frames import is_thread_start, own_start, program_frames, user_frames
from hangscope.memory.objects import Interpreter
from hangscope.memory.reader import Unreadable
from hangscope.model.capture import Frame, Gap, Group, Operation
from hangscope.plugins.torch.flight_recorder import (
    Dump,
    Entry,
    by_group,
    close_passed,
    description_of,
    operation,
)
from hangscope.plugins.torch.read_recorder import Recorder, hooked_recorders, own_recorder

HISTORY = 16  # for each group, of those that are done, and again of those that are not
LONG_HISTORY = 256  # of a few ranks in a stall, which may have parted many steps ago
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
        environment = python.environment()
        given = (environment.get(f"{prefix}NCCL_BLOCKING_WAIT", "") for prefix in ("TORCH_", ""))
        self._is_blocking = next(filter(None, given), "").lower() in ("1", "y", "yes", "t", "true")
        self._own: dict[str, Recorder] = {}
        self._hooked: dict[int, Recorder] = {}
        self._searches = dict.fromkeys(("gloo", "nccl"), 0)
        self._frames: dict[bytes, Frame] = {}
        self.found: list[Recorder] = []
        self.stacks: dict[int, list[Frame]] = {}  # of the latest reading, by path; the latest last
        self.descriptions: dict[str, str] = {}  # the names that the job has given its groups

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
                    found.is_blocking = self._is_blocking and backend == "nccl"
        own = [] if self._hooked else [self._own[b] for b in self._searches if b in self._own]
        return [*own, *self._hooked.values()]

    def read(self, groups: Collection[Group], history: int = HISTORY) -> dict[str, list[Operation]]:
        """Return the latest operations by group name."""
        found: dict[str, list[Operation]] = {}
        self.found, self.stacks = self.recorders(groups), {}
        for recorder in self.found:
            with contextlib.suppress(Unreadable):
                for name, entries in by_group(recorder.entries(history)).items():
                    # A hook numbers all of a group's backends together. Otherwise each counts
                    # for itself, and the last, NCCL, is the one that trains.
                    earlier = found.get(name, []) if self._hooked else []
                    made = [*earlier, *self._operations(recorder, entries, history)]
                    self.descriptions[name] = description_of(*entries[0].process_group[:2])
                    found[name] = sorted(made, key=lambda op: op.place)
        return found

    def _operations(
        self, recorder: Recorder, entries: list[Entry], history: int
    ) -> list[Operation]:
        close_passed(entries)
        operations, unfinished = [], 0
        for entry in Dump(entries).trimmed(4 * history).entries:
            made, stack = operation(entry), recorder.stack_of(entry, self._frames)
            own = user_frames(stack)
            unfinished += not made.is_done
            is_whole = not made.is_done and unfinished <= _WHOLE_STACKS
            made.frames = stack if is_whole else own[-1:]
            lines = [(frame.file.rpartition("/")[2], frame.line) for frame in program_frames(stack)]
            made.path, made.thread = zlib.crc32(ascii(lines).encode()) | 1, _thread_of(stack)
            self.stacks.pop(made.path, None)
            self.stacks[made.path] = stack
            made.place = entry.time_created_ns  # ids are each recorder's own
            operations.append(made)
        return operations


def _thread_of(stack: list[Frame]) -> str:
    """Return the function that a thread was started for, or nothing for the main thread."""
    stack = stack[own_start(stack) :]
    if not (stack and stack[0].file.endswith("/threading.py")):
        return ""
    targets = program_frames(stack) or [frame for frame in stack if not is_thread_start(frame)]
    return targets[0].function if targets else ""


def recorder_gaps(groups: Collection[Group]) -> list[Gap]:
    users = [group for group in groups if "nccl" in group.backend and len(group.ranks) > 1]
    has_issued = any(group.count for group in users) or all(g.count is None for g in users)
    is_blind = bool(users) and has_issued and not any(group.is_recorded for group in users)
    return [_OFF] if is_blind else []
