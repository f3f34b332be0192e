"""The times of a live rank's operations."""

from __future__ import annotations

import contextlib
import time
from collections import defaultdict
from collections.abc import Hashable, Sequence
from itertools import pairwise

from hangscope.memory.reader import Memory, Unreadable
from hangscope.model.capture import Frame
from hangscope.model.timing import History
from hangscope.plugins.torch.flight_recorder import Entry
from hangscope.plugins.torch.history import history_length, history_of
from hangscope.plugins.torch.read_recorder import Recorder

_LONGEST_POLL = 0.05
_SLACK_SECONDS = 2.0


class HistoryReader:
    """Reads one process's history of operations repeatedly, and keeps what it has read."""

    def __init__(self) -> None:
        self._entries: dict[Recorder, dict[int, Entry]] = defaultdict(dict)
        self._stacks: dict[int, list[Frame]] = {}  # by the time of each entry
        self._distinct: dict[Hashable, list[Frame]] = {}
        self._frames: dict[bytes, Frame] = {}
        self._completions: dict[tuple[Recorder, int], int] = {}
        self._polls: dict[Recorder, tuple[float, int]] = {}  # when, and the first that was not over

    def poll(self, recorders: Sequence[Recorder], memory: Memory) -> bool:
        """Note when the newest operations end, and return whether one is still under way.

        gloo does not record those times. All ranks leave a collective together, so they show how
        the hosts' clocks differ.
        """
        is_pending = False
        for recorder in recorders:
            number, is_over = recorder.newest(memory)
            now, (then, first) = time.time(), self._polls.get(recorder, (0.0, 0))
            if is_over and number >= first and now - then < _LONGEST_POLL:
                self._completions[recorder, number] = int(now * 1e9)
            self._polls[recorder] = now, number + is_over
            is_pending |= not is_over
        return is_pending

    def read(self, recorders: Sequence[Recorder], world_size: int) -> History | None:
        """Return the rank's history, or None if it is too short or cannot be read.

        Also return None if the rank has been still for much longer than it ever was before.
        """
        length, now = history_length(world_size), time.time()
        with contextlib.suppress(Unreadable):
            times = sorted(t for recorder in recorders for t in recorder.issue_times(length))
            gaps = sorted(b - a for a, b in pairwise(times))
            if len(gaps) < 3 or now - times[-1] > 2 * gaps[-2] + _SLACK_SECONDS:
                return None
            # Where one recorder's ring has been overwritten, the other's would show half the story.
            listed = [self._latest(recorder, length) for recorder in recorders]
            since = max((own[0].time_created_ns for own in listed if len(own) >= length), default=0)
            entries = [entry for own in listed for entry in own if entry.time_created_ns >= since]
            self._stacks = {(at := e.time_created_ns): self._stacks.get(at, []) for e in entries}
            is_polled = all("gloo" in entry.profiling_name for entry in entries)
            lag = {"lag": _LONGEST_POLL} if is_polled else {}
            return history_of(entries, lambda e: self._stacks[e.time_created_ns], now, **lag)
        return None

    def _latest(self, recorder: Recorder, length: int) -> list[Entry]:
        known = self._entries[recorder]
        entries = recorder.latest_entries(length, known)
        for entry in entries:
            if entry.record_id not in known:
                stack = recorder.stack_of(entry, self._frames)
                stack = self._distinct.setdefault(tuple(map(id, stack)), stack)
                self._stacks[entry.time_created_ns] = stack
            if "gloo" in entry.profiling_name:
                seen = self._completions.get((recorder, entry.record_id))
                entry.time_discovered_completed_ns = entry.time_discovered_completed_ns or seen
        self._entries[recorder] = {entry.record_id: entry for entry in entries}
        return sorted(entries, key=lambda entry: entry.record_id)
