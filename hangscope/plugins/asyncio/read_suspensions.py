"""What a task of any scheduler waits for, as far as the library call that it is in shows that."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator, Sequence

from hangscope.memory.frames import LiveFrame, native_method
from hangscope.memory.objects import Interpreter
from hangscope.memory.reader import UNEXPECTED
from hangscope.model.capture import Gap, Syscall, Thread
from hangscope.patterns import bare_name
from hangscope.plugins.asyncio.suspensions import JOINING, SERVING, UNREAD
from hangscope.plugins.sample import ProcessSample
from hangscope.plugins.sockets.read import descriptor_near
from hangscope.plugins.threads.read_handoffs import library_call
from hangscope.plugins.threads.read_locks import LockReader

# These are the names of libraries' functions and classes, which follow the standard library's.
_ENTERING = ("__enter__", "__aenter__", "acquire")
_SERVING = re.compile(r"accept|serve|serve_\w+")
_JOINING = re.compile(r"(Nursery\w*|Group|Task|Thread|Greenlet)\.(__aexit__|join|wait)$|\.joinall$")
_AWAITING = ("__await__", "__iter__")  # a future's, which say nothing of the call that made it
_DURATIONS = ("seconds", "delay", "duration")
_NEVER = 86_000  # seconds; with no timer, trio still wakes once a day
_FOR_EVER = 1e12


def is_in_event_loop(python: Interpreter, thread: Thread, innermost: LiveFrame) -> bool:
    """Return whether a thread's Python code waits in epoll, as a native library's may too."""
    if not (thread.syscall and thread.syscall.name == "epoll_wait"):
        return False
    with contextlib.suppress(*UNEXPECTED):
        owners = (found[1] for slot in innermost.stack if (found := native_method(python, slot)))
        return "select.epoll" in map(python.kind_of, (*innermost.stack, *owners))
    return False


def note_suspensions(
    look: ProcessSample,
    locks: LockReader,
    scheduler: Thread,
    tasks: Sequence[tuple[Thread, list[LiveFrame]]],
) -> None:
    """Note in the record of each of a scheduler's tasks what it waits for."""
    wanted = {}
    for record, frames in tasks:
        record.syscall = Syscall(UNREAD)
        with contextlib.suppress(*UNEXPECTED):
            if lock := _entered_lock(look.python, locks, frames):
                locks.adopted.add(lock)
                wanted[record.tid] = locks.named(frames, lock)
            else:
                _note_call(look, record, frames)
    # One that nobody is seen to hold may serve as a signal, so its wait stays unread.
    held: set[str] = set()
    for record, frames in look.stacks if wanted else ():
        held.update(hold.key for hold in locks.held(frames, wanted.get(record.tid)))
    for record, _ in tasks:
        if (found := wanted.get(record.tid)) and found.key in held:
            record.lock, record.syscall = found, Syscall("futex")
    _note_timers(scheduler, [record for record, _ in tasks])


def _entered_lock(python: Interpreter, locks: LockReader, frames: list[LiveFrame]) -> int | None:
    """Return the object that the user's line is entering or acquiring, if it can be released."""
    call = library_call(frames)
    if len(call) == len(frames):
        return None
    live, call = frames[-len(call) - 1], [f for f in call if bare_name(f.frame) not in _AWAITING]
    if call and bare_name(call[0].frame) not in _ENTERING:
        return None
    if (sites := locks.sites_of(live.frame)) is None:
        return None
    found = [live.evaluate(expression) for expression in (*sites.entering, *sites.acquiring)]
    if call:
        found = [each for each in found if each in call[0].variables.values()]
    elif sites.is_one_line:  # a compiled lock has no frame, so the line must leave no doubt
        return None
    if len(found) != 1 or not found[0]:
        return None
    classes = [python.memory.word(found[0] + 8)]
    for each in classes:
        if "release" in (python.class_members(each) or ()):
            return found[0]
        classes += python.base_classes(each) if len(classes) < 16 else ()
    return None


def _note_call(look: ProcessSample, record: Thread, frames: list[LiveFrame]) -> None:
    call = library_call(frames)
    python, names = look.python, [bare_name(live.frame) for live in call]
    if sleep := next((f for f in call if bare_name(f.frame) in ("sleep", "sleep_forever")), None):
        given = (python.number(sleep.variables.get(name)) for name in _DURATIONS)
        seconds = next((each for each in given if each is not None), _FOR_EVER)
        record.syscall = Syscall("sleep", wakes_in=min(seconds, _FOR_EVER))
    elif look.is_listening and any(map(_SERVING.fullmatch, names)):
        record.syscall = Syscall(SERVING)
    elif _JOINING.search(_callee(python, frames[-1], call)):
        record.syscall = Syscall(JOINING)
    else:
        numbers = (descriptor_near(python, live, ("self", "sock")) for live in reversed(call[-4:]))
        if (number := next((each for each in numbers if each is not None), None)) is not None:
            is_writing = any("send" in name or "write" in name for name in names)
            record.syscall = Syscall("write" if is_writing else "read", number)
            record.descriptors = [look.describe(number)]


def _callee(python: Interpreter, innermost: LiveFrame, call: Sequence[LiveFrame]) -> str:
    """Return the class and the name of the function that the user's line has called."""
    if call:
        return f"{python.kind_of(call[0].variables.get('self', 0))}.{bare_name(call[0].frame)}"
    slots = innermost.stack  # a compiled function has no frame
    for slot, following in zip(slots, [*slots[1:], 0], strict=False):
        if (found := native_method(python, slot)) and found[0] != "__exit__":
            return f"{python.kind_of(found[1] or following)}.{found[0]}"
    return ""


def _note_timers(scheduler: Thread, tasks: Sequence[Thread]) -> None:
    """Note that any task's wait may have a timeout, unless its scheduler sleeps with no timer.

    A timer that is no sleeping task's, and does not just tick, is taken for that timeout.
    """
    left = scheduler.syscall.wakes_in if scheduler.syscall else 0.0
    if left is None or left > _NEVER:
        return
    is_ticking = len({sample.switches for sample in scheduler.samples[-2:]}) > 1
    is_explained = is_ticking or any(t.syscall and t.syscall.name == "sleep" for t in tasks)
    for record in tasks:
        assert record.task and record.syscall
        record.task.may_time_out = True
        if not is_explained and record.syscall.name in (UNREAD, "futex"):
            record.syscall.wakes_in = left


def gaps_in(records: Sequence[Thread], package: str) -> Iterator[Gap]:
    """Yield the gaps that say what was not read of these tasks' waits."""
    unread = (r.task for r in records if r.task and r.syscall and r.syscall.name == UNREAD)
    if count := sum(1 + task.omitted for task in unread):
        tasks = "a task waits" if count == 1 else f"{count:,} tasks wait"
        yield Gap(
            f"{tasks} under {package} for something that is not read", "`--stacks` shows where"
        )
    if any(r.lock and r.task and r.task.may_time_out for r in records):
        problem = f"timeouts under {package} are not read, and one may end a wait for a lock"
        yield Gap(problem, "see whether your code sets one")
