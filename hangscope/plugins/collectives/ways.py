"""The two ways that ranks went, with the guards in the source that lie on each."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from hangscope.analyzers import alignment, claims
from hangscope.analyzers.calls import Call
from hangscope.analyzers.graph import Cycle, WaitGraph
from hangscope.analyzers.roots import Root
from hangscope.analyzers.stacks import place
from hangscope.analyzers.thread import ThreadNode
from hangscope.frames import has_own_code, program_frames, user_frames
from hangscope.model.capture import Block, Frame
from hangscope.model.diagnosis import Location
from hangscope.model.variables import Guard, Variables
from hangscope.plugins.collectives.mismatch import Divergence
from hangscope.plugins.collectives.sequences import has_skipped, operation_of, stack_of

_NOUNS = {"for": "loop", "while": "loop", "try": "`except`", "argument": "call"}


class Way:
    """Ranks that went one way, with the call that they made there, if any."""

    def __init__(self, calls: dict[ThreadNode, Call | None]) -> None:
        self.threads = list(calls)
        self.first = next(thread for thread in calls if thread.process.variables)
        self.call, self.variables = calls[self.first], self.first.process.variables or Variables()
        self._made = operation_of(self.first, self.call) if self.call else None

    @cached_property
    def frames(self) -> list[Frame]:
        recorded = stack_of(self.first.process, self._made) if self._made else []
        return recorded or program_frames(self.first.frames)

    @cached_property
    def path(self) -> list[tuple[str, str, int]]:
        return list(map(place, self.frames))

    @property
    def is_still_there(self) -> bool:
        issued, now = (user_frames(own) for own in (self.frames, self.first.frames))
        return list(map(place, issued)) == list(map(place, now))

    def differs_only_in_size(self, other: Way) -> bool:
        is_unequal = self.call and other.call and self.call.inputs != other.call.inputs
        return self.path == other.path and bool(is_unequal)

    def is_past(self, other: Way) -> bool:
        """Whether it stands further down in the function in which they part, or has left that."""
        depth = alignment.common_depth([self.path, other.path])
        ours, theirs = self.path[depth : depth + 1], other.path[depth : depth + 1]
        return not self.path or (
            bool(ours and theirs) and ours[0][:2] == theirs[0][:2] and ours > theirs
        )

    def forks(self, other: Way) -> Iterator[Fork]:
        """Yield the guards of its call, innermost first."""
        depth = alignment.common_depth([self.path, other.path])
        # What a rank meets further on follows from what it has skipped, or from the user's test.
        is_ahead, is_led = self._has_skipped(other), self._has_own_branch(other, depth)
        # A sharded model makes its collectives by which of its modules have run so far.
        is_in_model = bool(self.variables.module) and self.is_still_there
        for index, frame in reversed(list(enumerate(self.frames))):
            is_later = is_ahead or (is_led and not has_own_code([frame]))
            for guard in self.variables.guards.get(frame.file, {}).get(frame.line, ()):
                is_own = index >= depth and guard.kind != "argument"
                is_own &= not self._has_in(other, index, guard)
                is_moot = is_later and (is_own or index > depth)
                if guard.kind != "passed" or (is_own and is_in_model):
                    yield Fork(self, frame, guard, is_own and not is_moot, is_moot)

    def _has_skipped(self, other: Way) -> bool:
        ours, theirs = self._made, other._made
        return bool(ours and theirs and has_skipped(self.first.process, ours, theirs))

    def _has_own_branch(self, other: Way, depth: int) -> bool:
        users = ((i, frame) for i, frame in enumerate(self.frames) if has_own_code([frame]))
        return any(
            block.kind == "if" and not block.periodic and not self._has_in(other, index, block)
            for index, frame in users
            if index >= depth
            for block in self.first.blocks(frame)
        )

    def _has_in(self, other: Way, index: int, lines: Guard | Block) -> bool:
        """Whether the other way's frame at this depth is of the same function, within `lines`."""
        is_shared = self.path[:index] == other.path[:index]
        beside = (at[2] for at in other.path[index:][:1] if at[:2] == self.path[index][:2])
        return is_shared and any(lines.start <= line <= lines.end for line in beside)


class Fork(NamedTuple):
    """A guard on one way."""

    way: Way
    frame: Frame
    guard: Guard
    is_own: bool  # it decides whether this way's call is made, and not the other's
    is_moot: bool  # it would, but the ranks have parted before it

    @property
    def is_users(self) -> bool:
        return has_own_code([self.frame])

    @property
    def location(self) -> Location:
        return Location(self.frame.file, self.guard.line, self.frame.function, self.guard.text)

    def __str__(self) -> str:
        return f"the {_NOUNS.get(self.guard.kind, '`if`')} at {self.location}"


def ways_of(root: Root, graph: WaitGraph) -> tuple[Way, Way] | None:
    """Return the way of the ranks that strayed and that of the most others, if both were read."""
    end, blamed = root.place, {c for c in root.culprits if isinstance(c, ThreadNode)}
    if not any(thread.process.variables for thread in blamed):
        return None
    sides: list[dict[ThreadNode, Call | None]]
    if isinstance(end, Divergence) and end.sides:
        sides = [dict(side) for side in end.sides]
    elif isinstance(end, ThreadNode):
        meeting, _ = claims.waiting_meeting(end, graph)
        sides = [{end: None}, dict(meeting.calls)] if meeting and end.is_main else []
    else:
        meetings = end.meetings if isinstance(end, Cycle) else graph.meetings
        calls = {thread: call for meeting in meetings for thread, call in meeting.calls.items()}
        sides = [
            {thread: calls[thread] for thread in alike}
            for is_blamed in (True, False)
            for alike in alignment.by_path([t for t in calls if (t in blamed) == is_blamed])
        ]
    sides = [side for side in sides if any(thread.process.variables for thread in side)]
    sides.sort(key=lambda side: (blamed.isdisjoint(side), len(side)))
    return (Way(sides[0]), Way(sides[-1])) if len(sides) > 1 else None
