"""Which thread runs an event loop, and the loop's main tasks and timers."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence

from hangscope import frames as known
from hangscope.memory.frames import LiveFrame, closure_of
from hangscope.memory.objects import Interpreter
from hangscope.memory.reader import UNEXPECTED
from hangscope.model.capture import Thread
from hangscope.plugins.asyncio.read_awaits import Awaited, follow_future, functions_among
from hangscope.plugins.asyncio.read_tasks import TaskObject, callbacks_of
from hangscope.plugins.sample import ProcessSample

_UVLOOP_WORDS = 48


def thread_of(sample: ProcessSample, loop: int) -> Thread | None:
    """Return the thread that runs `loop`, or None if the loop is not running."""
    python = sample.python
    with contextlib.suppress(*UNEXPECTED):
        if ident := python.follow(loop, "_thread_id"):
            return sample.threads.get(python.integer(ident) or 0)
        words = python.memory.words(loop, _UVLOOP_WORDS)
        return next((sample.threads[word] for word in words if word in sample.threads), None)
    return None


def loop_values(sample: ProcessSample) -> Iterator[int]:
    """Yield the objects in the calls that started the loops. The main tasks are among them."""
    for _, frames in sample.read_callers():
        yield from _start_values(frames)


def _start_values(frames: Sequence[LiveFrame]) -> Iterator[int]:
    start = known.loop_start([live.frame for live in frames])
    for live in reversed(frames[: start or None][-4:]):
        with contextlib.suppress(*UNEXPECTED):
            if "/asyncio/" in live.frame.file or known.loop_start([live.frame]):
                yield from live.variables.values()
            elif live is frames[-1]:
                yield from live.stack[:4]


def main_tasks(
    python: Interpreter, frames: Sequence[LiveFrame], tasks: Mapping[int, TaskObject]
) -> list[int]:
    """Return the addresses of the tasks that the loop was started to complete."""
    by_coroutine = {task.coroutine: address for address, task in tasks.items()}
    for value in _start_values(frames):
        if value in tasks or value in by_coroutine:
            return [by_coroutine.get(value, value)]
        if python.kind_of(value) == "_GatheringFuture":
            follow_future(python, value, found := Awaited())
            return [a for a in found.tasks if a in tasks and not tasks[a].exception]
    return []


def count_timers(python: Interpreter, loop: int) -> int | None:
    """Count the loop's pending timers. Return None for uvloop, whose timers cannot be read."""
    with contextlib.suppress(*UNEXPECTED):
        fields = python.attributes(loop)
        cancelled = python.integer(fields["_timer_cancelled_count"]) or 0
        return python.memory.word(fields["_scheduled"] + 16) - cancelled
    return None


def mirrors(python: Interpreter, task: int) -> list[int]:
    """Return the futures that the task will set when it ends, as in `run_coroutine_threadsafe`."""
    functions = functions_among(python, callbacks_of(python, task))
    return [found for f in functions if (found := closure_of(python, f).get("destination"))]
