"""Queues, events and futures: which one a thread waits on, and who else uses it."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Sequence

from hangscope import frames as known
from hangscope.memory.frames import LiveFrame
from hangscope.memory.objects import Interpreter
from hangscope.memory.reader import Unreadable
from hangscope.model.capture import Handoff, HandoffKind, Thread
from hangscope.patterns import FramePattern

Waits = list[tuple[FramePattern, HandoffKind]]

_SIGNALS: dict[str, HandoffKind] = {"Condition": "condition", "Barrier": "barrier"}
_WAITS: Waits = [
    (FramePattern("queue.py", "get"), "queue item"),
    (FramePattern("queue.py", "put"), "queue space"),
    (FramePattern("queue.py", "join"), "queue tasks"),
    (FramePattern("concurrent/futures/_base.py", "result", "exception"), "future"),
    (FramePattern("threading.py", "wait", "wait_for"), "event"),
]


def library_call(frames: Sequence[LiveFrame]) -> Sequence[LiveFrame]:
    """Return the library frames that the user's innermost line has called."""
    return frames[len(frames) - len(known.blocking_frames([live.frame for live in frames])) :]


def handoff_in(python: Interpreter, frames: Sequence[LiveFrame], waits: Waits) -> Handoff | None:
    for live in frames:
        for pattern, kind in waits:
            if pattern.matches(live.frame) and "self" in live.variables:
                address = live.variables["self"]
                return Handoff(_SIGNALS.get(python.type_name(address), kind), hex(address))
    return None


def awaited(python: Interpreter, frames: Sequence[LiveFrame]) -> Handoff | None:
    library = library_call(frames)
    if handoff := handoff_in(python, library, _WAITS):
        return handoff
    for slot in frames[-1].stack:  # SimpleQueue is C, and leaves no frame
        with contextlib.suppress(Unreadable):
            if not library and python.type_name(slot) == "_queue.SimpleQueue":
                return Handoff("queue item", hex(slot))
    return None


def own_frames(frames: Sequence[LiveFrame]) -> list[LiveFrame]:
    own = {id(frame) for frame in known.user_frames([live.frame for live in frames])}
    return [live for live in frames if id(live.frame) in own]


def served(frames: Sequence[LiveFrame], keys: Collection[str]) -> list[str]:
    """Return those of `keys` that this thread's own code refers to."""
    nearby = (hex(address) for live in own_frames(frames) for address in live.nearby())
    return sorted({key for key in nearby if key in keys}) if keys else []


def note_tasks(
    python: Interpreter, thread: Thread, frames: Sequence[LiveFrame], keys: Collection[str]
) -> None:
    """Note which of the awaited `keys` an executor's thread is running, and which are queued."""

    def served_by(task: int) -> list[str]:
        """Return the awaited keys of a task's future, and of the events that watch that.

        `wait` and `as_completed` watch a future through such events.
        """
        if (future := python.attributes(task).get("future")) is None:
            return []
        waiters = python.elements(python.attributes(future)["_waiters"])
        events = (python.attributes(waiter)["event"] for waiter in waiters)
        return [key for key in map(hex, (future, *events)) if key in keys]

    for live in frames[::-1] if keys else ():
        if known.EXECUTOR_TASK.matches(live.frame):
            thread.runs += served_by(live.variables["self"])
        elif known.EXECUTOR_THREAD.matches(live.frame):
            tasks = python.contents(live.variables["work_queue"])
            thread.queued = sorted({key for task in tasks for key in served_by(task)})
