"""Following a few of a program's tasks from sample to sample, each in a record like a thread's."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass

from hangscope import frames as known
from hangscope.memory.frames import LiveFrame
from hangscope.memory.objects import Interpreter
from hangscope.memory.reader import Unreadable
from hangscope.model.capture import Sample, Task, Thread
from hangscope.plugins.sample import ProcessSample

MOST_FOLLOWED, FEWEST_ALIKE = 128, 3
_TIMERS = ("h", "timeout_handle")  # asyncio's variables for the timer of a wait

Marks = tuple[Hashable, Hashable, Hashable]


@dataclass(slots=True)
class Trail:
    """What is kept of one task between samples."""

    born_at: float | None
    place: Hashable = None  # the instructions at which it stands
    record: Thread | None = None  # once it is followed
    marks: Marks = (None, None, None)

    def add_sample(
        self, look: ProcessSample, frames: list[LiveFrame], marks: Marks, *, is_ready: bool = False
    ) -> Thread:
        """Renew the task's record with a sample at `frames`, which join `look.stacks`."""
        old = self.record
        assert old
        stack = [live.frame for live in frames]
        for frame in known.user_frames(stack):
            look.site(frame)
        record = Thread(old.tid, old.name, old.samples, old.stacks, is_daemon=True, facts=old.facts)
        last = old.samples[-1] if old.samples else Sample(look.at, "S", 0, 1)
        woke, changed, counted = (
            bool(old.samples) and a != b for a, b in zip(marks, self.marks, strict=True)
        )
        switches = last.switches + 2 * (woke or changed)
        sample = Sample(look.at, "R" if is_ready and old.samples else "S", 0, switches)
        sample.variables, sample.counts = last.variables + changed, last.counts + counted
        sample.stack = record.remember(stack)
        record.samples.append(sample)
        self.record, self.marks = record, marks
        look.stacks += [(record, frames)] if frames else []
        return record


def marks_of(python: Interpreter, frames: list[LiveFrame], awaited: int = 0) -> Marks:
    """Return three fingerprints by which to compare samples of a task.

    They change when it wakes, when the user's variables change, and when integers among those do.
    """
    own = {id(frame) for frame in known.user_frames([live.frame for live in frames])}
    waking: list[Hashable] = [awaited]
    variables: list[Hashable] = []
    integers: list[Hashable] = []
    for live in frames:
        waking.append(live.frame.position)
        with contextlib.suppress(Unreadable):  # a call may have ended since it was found
            for name, value in live.variables.items():
                if id(live.frame) in own:
                    variables.append(value if (number := python.number(value)) is None else number)
                    integers += [number] if isinstance(number, int) else []
                elif name in _TIMERS and "TimerHandle" in python.type_name(value):
                    fields = python.memory.words(value + 16, python.size_of(value) // 8 - 2)
                    waking += (
                        python.number(f) if python.kind_of(f) == "float" else f for f in fields
                    )
                else:
                    waking.append(python.number(value) or value)
    return tuple(waking), tuple(variables), tuple(integers)


def by_place(trails: Mapping[int, Trail]) -> list[list[int]]:
    """Group tasks by where they stand, with those already followed first, and then the oldest."""
    groups: dict[Hashable, list[int]] = defaultdict(list)
    for address in sorted(trails, key=lambda a: -1 if trails[a].record else trails[a].born_at or 0):
        groups[trails[address].place].append(address)
    return list(groups.values())


def choose(groups: list[list[int]], first: Collection[int] = ()) -> list[int]:
    """Return the tasks to follow: all if they are few, and else some of each group."""
    share = MOST_FOLLOWED
    if sum(map(len, groups)) > MOST_FOLLOWED:
        share = max(FEWEST_ALIKE, MOST_FOLLOWED // len(groups))
    return list(dict.fromkeys(a for own in (list(first), *groups) for a in own[:share]))


def count_omitted(groups: list[list[int]], chosen: Collection[int]) -> dict[int, int]:
    """Map the first task of each group to the number of its tasks that are not followed."""
    followed = set(chosen)
    return {own[0]: len(own) - len(followed.intersection(own)) for own in groups}


def unread_record(tid: int, at: float, loop: int, count: int = 1) -> Thread:
    """Return a record without a stack, which stands for tasks that could not be read."""
    samples, task = [Sample(at, "S", 0, 0)], Task(loop, omitted=count - 1)
    return Thread(tid, "unread", samples, task=task, title="some tasks")
