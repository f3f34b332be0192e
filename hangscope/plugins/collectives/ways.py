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
from hangscope.frames import program_frames, user_frames
from hangscope.model.capture import Frame
from hangscope.model.diagnosis import Location
from hangscope.model.variables import Guard, Variables
from hangscope.plugins.collectives.mismatch import Divergence
from hangscope.plugins.collectives.sequences import issued_from

_NOUNS = {"for": "loop", "while": "loop", "try": "`except`", "argument": "call"}


class Way:
    """Ranks that went one way, with the call that they made there, if any."""

    def __init__(self, calls: dict[ThreadNode, Call | None]) -> None:
        self.threads = list(calls)
        self.first = next(thread for thread in calls if thread.process.variables)
        self.call, self.variables = calls[self.first], self.first.process.variables or Variables()

    @cached_property
    def frames(self) -> list[Frame]:
        recorded = issued_from(self.first, self.call) if self.call else []
        return recorded or program_frames(self.first.frames)

    @cached_property
    def path(self) -> list[tuple[str, str, int]]:
        return list(map(place, self.frames))

    @property
    def is_still_there(self) -> bool:
        issued, now = (user_frames(own) for own in (self.frames, self.first.frames))
        return list(map(place, issued)) == list(map(place, now))

    def forks(self, other: Way) -> Iterator[Fork]:
        """Yield the guards of its call, innermost first."""
        depth = alignment.common_depth([self.path, other.path])
        for index, frame in reversed(list(enumerate(self.frames))):
            beside = [at[2] for at in other.path[index:][:1] if at[:2] == place(frame)[:2]]
            for guard in self.variables.guards.get(frame.file, {}).get(frame.line, ()):
                is_over_both = index == depth and any(guard.start <= n <= guard.end for n in beside)
                is_own = index >= depth and not is_over_both and guard.kind != "argument"
                # A sharded model makes its collectives by which of its modules have run so far.
                if guard.kind != "passed" or (
                    is_own and self.variables.module and self.is_still_there
                ):
                    yield Fork(self, frame, guard, is_own)


class Fork(NamedTuple):
    """A guard on one way."""

    way: Way
    frame: Frame
    guard: Guard
    is_own: bool  # it decides whether this way's call is made, and not the other's

    @property
    def location(self) -> Location:
        return Location(self.frame.file, self.guard.line, self.frame.function, self.guard.text)

    def __str__(self) -> str:
        return f"the {_NOUNS.get(self.guard.kind, '`if`')} at {self.location}"


def ways_of(root: Root, graph: WaitGraph) -> tuple[Way, Way] | None:
    """Return the way of the ranks that strayed and that of the most others, if both were read."""
    end, blamed = root.place, {c for c in root.culprits if isinstance(c, ThreadNode)}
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
