"""Which thread runs an event loop, and the loop's main tasks and timers."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence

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


def main_tasks(
    python: Interpreter, frames: Sequence[LiveFrame], tasks: Mapping[int, TaskObject]
) -> list[int]:
    """Return the addresses of the tasks that the loop was started to complete."""
    by_coroutine = {task.coroutine: address for address, task in tasks.items()}
    start = known.loop_start([live.frame for live in frames])
    for live in reversed(frames[: start or None][-4:]):
        with contextlib.suppress(*UNEXPECTED):
            is_asyncio = "/asyncio/" in live.frame.file
            values = (
                live.variables.values()
                if is_asyncio
                else live.stack[:4]
                if live is frames[-1]
                else ()
            )
            for value in values:
                if value in tasks or value in by_coroutine:
                    return [by_coroutine.get(value, value)]
                if python.kind_of(value) == "_GatheringFuture":
                    follow_future(python, value, found := Awaited())
                    return found.tasks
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
