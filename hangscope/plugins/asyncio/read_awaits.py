"""What a suspended task waits for, from its frames and from the future that it awaits."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from hangscope.memory.frames import LiveFrame, closure_of, function_parts
from hangscope.memory.objects import Interpreter
from hangscope.memory.reader import UNEXPECTED
from hangscope.model.capture import Handoff
from hangscope.patterns import FramePattern
from hangscope.plugins.asyncio.read_tasks import callbacks_of
from hangscope.plugins.sample import ProcessSample
from hangscope.plugins.sockets.read import descriptor_near
from hangscope.plugins.threads.read_handoffs import Waits, handoff_in, library_call

SLEEP = FramePattern("asyncio/tasks.py", "sleep")
_TIMED = FramePattern("asyncio/tasks.py", "sleep", "wait_for", "_wait")
_ACQUIRE = FramePattern("asyncio/locks.py", "acquire")
_DRAIN = FramePattern("asyncio/streams.py", "drain")
_CHILD = FramePattern("asyncio/subprocess.py", "wait")
_ANYIO = FramePattern("anyio/_backends/_asyncio.py")
_OFFLOADING = FramePattern("anyio/_backends/_asyncio.py", "run_sync_in_worker_thread")
# Where a frame keeps the futures for which it waits: a variable, and attributes of that.
_COLLECTED = [
    (FramePattern("asyncio/tasks.py", "_wait"), ["fs"]),
    (FramePattern("asyncio/tasks.py", "wait_for", "_cancel_and_wait"), ["fut"]),
    (FramePattern("asyncio/tasks.py", "_wait_for_one"), ["todo"]),
    (FramePattern("asyncio/tasks.py", "_wait_for_one"), ["self", "_todo"]),
    (FramePattern("asyncio/taskgroups.py", "__aexit__", "_aexit"), ["self", "_tasks"]),
    (FramePattern("anyio/_backends/_asyncio.py", "__aexit__"), ["self", "_tasks"]),
]
_HANDOFFS: Waits = [
    (FramePattern("asyncio/queues.py", "get"), "queue item"),
    (FramePattern("asyncio/queues.py", "put"), "queue space"),
    (FramePattern("asyncio/queues.py", "join"), "queue tasks"),
    (FramePattern("asyncio/locks.py", "wait", "wait_for"), "event"),
]
_DEEPEST, _MOST_FUTURES = 4, 1000


@dataclass
class Awaited:
    """What a suspended task waits for."""

    tasks: list[int] = field(default_factory=list)  # some may have ended, or be other futures
    is_any: bool = False
    offloaded: int | None = None  # the future that one of anyio's threads is to set
    needs_a_thread: bool = False  # all of anyio's threads are busy
    executor_futures: list[int] = field(default_factory=list)
    futures: list[int] = field(default_factory=list)  # for anyone to set
    handoff: Handoff | None = None
    lock: int | None = None
    call: str = "futex"  # the system call that a thread would use for the same wait
    argument: int | None = None
    is_zeromq: bool = False
    timeouts: list[float] = field(default_factory=list)


def read_awaited(python: Interpreter, frames: Sequence[LiveFrame], future: int) -> Awaited:
    found = Awaited(timeouts=list(_timeouts(python, frames)))
    library = library_call(frames)
    innermost = _in_asyncio(library)
    if frames and SLEEP.matches(frames[-1].frame):
        found.call = "sleep"
    elif offloading := next((f for f in innermost if _OFFLOADING.matches(f.frame)), None):
        found.offloaded = offloading.variables.get("future")
        found.needs_a_thread = found.offloaded is None
    elif not (_read_collected(python, innermost, found) or _read_outside(python, library, found)):
        _read_primitive(python, innermost, found)
        if not (found.lock or found.handoff):
            follow_future(python, future, found)
    return found


def _in_asyncio(library: Sequence[LiveFrame]) -> Sequence[LiveFrame]:
    """Return the innermost run of frames that belong to asyncio or anyio."""
    others = [
        i
        for i, f in enumerate(library)
        if "/asyncio/" not in f.frame.file and "/anyio/" not in f.frame.file
    ]
    return library[max(others, default=-1) + 1 :]


def _timeouts(python: Interpreter, frames: Sequence[LiveFrame]) -> Iterator[float]:
    for live in frames:
        if _TIMED.matches(live.frame):
            seconds = python.number(live.variables.get("delay") or live.variables.get("timeout"))
            yield from [min(seconds, 1e12)] if seconds is not None else []
        elif not live.code.names.isdisjoint({"timeout", "timeout_at"}):
            for slot in live.stack:
                owner = python.memory.word(slot + 24) if python.kind_of(slot) == "method" else slot
                if python.kind_of(owner) == "Timeout":
                    left = (python.number(python.follow(owner, "_when")) or 0) - time.monotonic()
                    yield from [round(left, 3)] if left > 0 else []


def _read_collected(python: Interpreter, frames: Sequence[LiveFrame], found: Awaited) -> bool:
    for live in frames:
        for pattern, (name, *path) in _COLLECTED:
            if pattern.matches(live.frame) and (
                held := python.follow(live.variables.get(name), *path)
            ):
                kind = python.type_name(held)
                if "Task" not in kind and "Future" not in kind and not python.members(held):
                    continue  # since 3.12, `wait_for` runs a coroutine in its caller's task
                until = live.variables.get("return_when")
                found.is_any = "_wait_for_one" in live.frame.function or (
                    until is not None and python.string(until) == "FIRST_COMPLETED"
                )
                _follow_all(python, python.members(held) or [held], found, _DEEPEST)
                return True
    return False


def worker_threads(sample: ProcessSample) -> dict[int, int]:
    """Map each future that an anyio worker thread is to set to that thread's tid."""
    frames = ((t, f) for t, own in sample.read_callers() if not t.task for f in own)
    working = ((thread, live) for thread, live in frames if _ANYIO.matches(live.frame))
    return {live.variables["future"]: t.tid for t, live in working if "future" in live.variables}


def _read_outside(python: Interpreter, library: Sequence[LiveFrame], found: Awaited) -> bool:
    """Note a wait for a child process, socket or pipe in `found`, and return whether it is one."""
    for live in library[-2:]:
        if _CHILD.matches(live.frame):
            found.call = "wait4"
            found.argument = python.integer(python.attributes(live.variables["self"])["pid"])
            return True
    if any(_ACQUIRE.matches(live.frame) for live in library[-1:]):
        return False
    for live in reversed(library[-3:]):
        if (number := descriptor_near(python, live, ("self", "sock"))) is not None:
            is_writing = any(_DRAIN.matches(other.frame) for other in library)
            found.call, found.argument = "write" if is_writing else "read", number
            return True
    return False


def _read_primitive(python: Interpreter, frames: Sequence[LiveFrame], found: Awaited) -> None:
    if frames and _ACQUIRE.matches(frames[-1].frame):
        found.lock = frames[-1].variables["self"]
    else:
        found.handoff = handoff_in(python, frames, _HANDOFFS)


def follow_future(python: Interpreter, future: int, found: Awaited, depth: int = _DEEPEST) -> None:
    """Add to `found` the tasks or futures that will complete `future`.

    A future that mirrors another is followed through its callback, which refers to the other.
    """
    with contextlib.suppress(*UNEXPECTED):
        if "Task" in (kind := python.type_name(future)):
            found.tasks.append(future)
            return
        if not (callbacks := callbacks_of(python, future)) or not depth:
            return
        if kind == "_GatheringFuture":
            children = python.elements(python.attributes(future)["_children"])
            _follow_all(python, children, found, depth - 1)
            return
        for function in functions_among(python, callbacks):
            closure = closure_of(python, function)
            if "/zmq/" in function_parts(python, function)[0].file:
                found.is_zeromq = True
            elif (source := closure.get("source") or closure.get("inner")) and source != future:
                if "_condition" in python.attributes(source):
                    found.executor_futures.append(source)
                else:
                    follow_future(python, source, found, depth - 1)
            else:
                continue
            return
        found.futures.append(future)


def _follow_all(python: Interpreter, futures: Sequence[int], found: Awaited, depth: int) -> None:
    for future in futures[:_MOST_FUTURES]:
        follow_future(python, future, found, depth)
    found.tasks += futures[_MOST_FUTURES:]  # those that are known as tasks need no reading


def functions_among(python: Interpreter, callbacks: Sequence[int]) -> Iterator[int]:
    """Yield the Python function behind each callback, unwrapping methods and partials."""
    for callback in callbacks:
        is_wrapped = python.type_name(callback) in ("method", "functools.partial")
        function = python.memory.word(callback + 16) if is_wrapped else callback
        if python.type_name(function) == "function":
            yield function
