"""Sampling a program's tasks as its threads are sampled, without a pause.

A server may have tens of thousands. The lines at which each stands (its place) are read once.
Of the tasks at one place, only the oldest few are followed from sample to sample.
"""

from __future__ import annotations

import contextlib
import re
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field

from hangscope import frames as known
from hangscope.memory.coroutines import Coroutines, Place
from hangscope.memory.frames import LiveFrame
from hangscope.memory.objects import Interpreter
from hangscope.memory.reader import UNEXPECTED, Unreadable
from hangscope.model.capture import Frame, Gap, Handoff, Sample, Syscall, Task, Thread
from hangscope.plugins.asyncio import read_loops
from hangscope.plugins.asyncio.read_awaits import SLEEP, Awaited, read_awaited, worker_threads
from hangscope.plugins.asyncio.read_tasks import TaskFinder, TaskObject, callbacks_of
from hangscope.plugins.sample import ProcessSample
from hangscope.plugins.threads.read_locks import LockReader

_MOST_FOLLOWED, _FEWEST_ALIKE = 128, 3
_MOST_PLACED = 20_000  # in one sample
_NUMBERED = re.compile(r"Task-(\d+)")
_TIMERS = ("h", "timeout_handle")  # asyncio's variables for the timer of a wait

_Key = tuple[int, str]  # address and name: an address is reused at once, a task's number never


@dataclass
class _Seen:
    born_at: float | None
    awaited: int = -1  # the future that it awaited when its place was read
    latest: int = -1
    place: Hashable = None
    first_frame: int = 0
    record: Thread | None = None
    marks: tuple[Hashable, Hashable, Hashable] = (None, None, None)
    found: Awaited = field(default_factory=Awaited)


class TaskWatch:
    def __init__(self) -> None:
        self.records: list[Thread] = []
        self.gaps: list[Gap] = []
        self._seen: dict[_Key, _Seen] | None = None
        self._finder: TaskFinder | None = None
        self._count = 0
        self._running: dict[int, tuple[Hashable, float]] = {}  # what each thread is in, since when

    def sample(self, look: ProcessSample, locks: LockReader) -> None:
        """Sample the process's tasks, and add their stacks to `look.stacks`."""
        self._finder = finder = self._finder or TaskFinder(look.python)
        earlier, self._seen, self.records = self._seen, {}, []
        for each in look.threads.values():
            each.holds_loop_since = None
        tasks = finder.tasks(look)
        threads = {
            loop: read_loops.thread_of(look, loop) for loop in {t.loop for t in tasks.values()}
        }
        tasks = {address: task for address, task in tasks.items() if threads[task.loop]}
        if not tasks:
            return
        coroutines = Coroutines(look.python)
        seen = dict(self._placed(look, tasks, coroutines, earlier))
        frames_of = {thread.tid: frames for thread, frames in look.read_callers()}
        mains, held = {}, {}
        for loop, thread in threads.items():
            if thread:
                own = {a: tasks[a] for a in seen if tasks[a].loop == loop}
                mains[loop] = read_loops.main_tasks(look.python, frames_of.get(thread.tid, []), own)
                held[loop] = self._holder(look.at, thread, frames_of.get(thread.tid, []), own, seen)
        groups = _by_place(seen)
        chosen = self._choose(groups, seen, [a for own in mains.values() for a in own])
        tids = {a: t.tid for loop, t in threads.items() if t and (a := held[loop])}
        omitted = {own[0]: len(set(own) - set(chosen)) for own in groups.values()}
        for address in chosen:
            task, thread = tasks[address], threads[tasks[address].loop]
            if thread and address not in tids:
                with contextlib.suppress(*UNEXPECTED):
                    is_held = held[task.loop] is not None
                    record = self._follow(look, locks, coroutines, task, seen[address], is_held)
                    assert record.task
                    record.task.loop, record.task.omitted = thread.tid, omitted.get(address, 0)
                    tids[address] = record.tid
        for loop, thread in threads.items():
            if thread and held[loop] is None:
                thread.awaits = [tids[address] for address in mains[loop] if address in tids]
                self._note_timers(look, loop, thread)
        self._link(look, seen, tids)

    def _placed(
        self,
        look: ProcessSample,
        tasks: dict[int, TaskObject],
        coroutines: Coroutines,
        earlier: Mapping[_Key, _Seen] | None,
    ) -> Iterator[tuple[int, _Seen]]:
        assert self._finder and self._seen is not None
        loops, stacks = {task.loop for task in tasks.values()}, _stacks(look, coroutines, tasks)
        tasks |= {t.address: t for t in self._finder.failed_near(stacks) if t.loop in loops}
        left = _MOST_PLACED
        for address, task in tasks.items():
            with contextlib.suppress(Unreadable):
                key = address, self._finder.name(task)
                seen = (earlier or {}).get(key) or _Seen(None if earlier is None else look.at)
                if not (task.awaited or task.exception) and coroutines.has_ended(task.coroutine):
                    continue
                self._seen[key] = seen
                # Among many tasks, a moving one's place is read again only once it stands still.
                is_due = (
                    seen.place is None
                    or seen.latest == task.awaited
                    or len(tasks) <= _MOST_FOLLOWED
                )
                is_new, seen.latest = seen.awaited != task.awaited or not task.awaited, task.awaited
                if is_due and is_new and (left := left - 1) > 0:
                    places = _places(coroutines, task)
                    seen.awaited, seen.place = task.awaited, tuple(place[1:] for place in places)
                    seen.first_frame = places[0].frame if places else 0
                if seen.place is not None:
                    yield address, seen

    def _holder(
        self,
        at: float,
        thread: Thread,
        frames: list[LiveFrame],
        tasks: Mapping[int, TaskObject],
        seen: Mapping[int, _Seen],
    ) -> int | None:
        """Return the task that a thread has run since the last sample, or None if there is none.

        Return 0 if it runs a plain callback. Also set `thread.holds_loop_since`.
        """
        stack, addresses = thread.frames, {live.address for live in frames}
        active = (a for a, task in tasks.items() if not (task.awaited or task.exception))
        running = next((a for a in active if seen[a].first_frame in addresses), None)
        # uvloop's `run_forever` has no frame, and a coroutine's is then the only sign of a task.
        is_in_task = any(live.code.is_coroutine for live in frames)
        if running is None and (is_in_task or 0 < known.loop_start(stack) < len(stack)):
            running = 0
        now = (running, id(seen.get(running or 0))) if running is not None else None
        before, since = self._running.get(thread.tid, (now, at))
        self._running[thread.tid] = now, (since := since if now == before else at)
        thread.holds_loop_since = since if now else None
        return running if now == before else None

    def _choose(
        self, groups: Mapping[Hashable, list[int]], seen: Mapping[int, _Seen], mains: list[int]
    ) -> list[int]:
        share = max(_FEWEST_ALIKE, _MOST_FOLLOWED // len(groups)) if groups else 0
        share = share if len(seen) > _MOST_FOLLOWED else _MOST_FOLLOWED
        chosen = dict.fromkeys(
            [
                *(a for a in mains[:share] if a in seen),
                *(a for own in groups.values() for a in own[:share]),
            ]
        )
        for address in list(chosen):  # and those for which they were last seen to wait
            awaited = {a: seen[a] for a in seen[address].found.tasks if a in seen}
            chosen |= dict.fromkeys(
                a for own in _by_place(awaited).values() for a in own[:_FEWEST_ALIKE]
            )
        return list(chosen)[: 4 * _MOST_FOLLOWED]

    def _follow(
        self,
        look: ProcessSample,
        locks: LockReader,
        coroutines: Coroutines,
        task: TaskObject,
        seen: _Seen,
        is_held: bool,
    ) -> Thread:
        python = look.python
        assert self._finder
        task = self._finder.read(task.address)
        places = _places(coroutines, task)
        frames = list(map(coroutines.live, places))
        is_waiting = bool(task.awaited and callbacks_of(python, task.awaited))
        seen.found = found = read_awaited(python, frames, task.awaited) if is_waiting else Awaited()
        marks = _marks(python, frames, task.awaited)
        frames = frames[:-1] if frames[1:] and SLEEP.matches(frames[-1].frame) else frames
        stack = [live.frame for live in frames]
        for frame in known.user_frames(stack):
            look.site(frame)
        if (old := seen.record) is None:
            self._count += 1
            old = Thread(-self._count, _name(self._finder.name(task), stack))
        record = Thread(old.tid, old.name, old.samples, old.stacks, is_daemon=True, facts=old.facts)
        record.task = Task(0, seen.born_at)
        last = old.samples[-1] if old.samples else Sample(look.at, "S", 0, 1)
        woke, changed, counted = (
            bool(old.samples) and a != b for a, b in zip(marks, seen.marks, strict=True)
        )
        is_ready = not (is_waiting or task.exception or is_held) and bool(old.samples)
        sample = Sample(look.at, "R" if is_ready else "S", 0, last.switches + 2 * (woke or changed))
        sample.variables, sample.counts = last.variables + changed, last.counts + counted
        sample.stack = record.remember(stack)
        record.samples.append(sample)
        seen.record, seen.marks = record, marks
        if task.exception:
            record.task.exception = python.type_name(task.exception)
            record.task.message = python.message(task.exception)
        elif is_waiting:
            _note_wait(look, locks, record, frames, found)
        record.runs = list(map(hex, read_loops.mirrors(python, task.address)))
        self.records.append(record)
        look.contexts[record.tid] = task.context
        look.stacks += [(record, frames)] if frames else []
        return record

    def _note_timers(self, look: ProcessSample, loop: int, thread: Thread) -> None:
        assert self._seen
        own = [
            s
            for s in self._seen.values()
            if s.record and s.record.task and s.record.task.loop == thread.tid
        ]
        timed = sum(len(seen.found.timeouts) for seen in own)
        timers = read_loops.count_timers(look.python, loop)
        if timers is None:
            timers = int(thread.syscall is not None and thread.syscall.wakes_in is not None)
        for task in (record.task for record in self.records if record.task):
            task.has_foreign_timers |= task.loop == thread.tid and timers > timed

    def _link(
        self, look: ProcessSample, seen: Mapping[int, _Seen], tids: Mapping[int, int]
    ) -> None:
        followed = [seen[address] for address, tid in tids.items() if tid < 0]
        offloading = [each.record.tid for each in followed if each.record and each.found.offloaded]
        workers: dict[int, int] = {}
        with contextlib.suppress(Unreadable):
            workers = worker_threads(look) if offloading else {}
        for record, found in ((each.record, each.found) for each in followed if each.record):
            record.awaits = [tids[task] for task in found.tasks if task in tids]
            record.awaits += [tid for future, tid in workers.items() if future == found.offloaded]
            record.awaits += offloading * found.needs_a_thread
            record.awaits_any = found.is_any or found.needs_a_thread


def _places(coroutines: Coroutines, task: TaskObject) -> list[Place]:
    """Return where a task stands, or its traceback if it has raised."""
    if task.exception:
        return coroutines.traceback(task.exception)
    return coroutines.chain(task.coroutine)


def _stacks(
    look: ProcessSample, coroutines: Coroutines, tasks: Mapping[int, TaskObject]
) -> Iterator[list[LiveFrame]]:
    """Lazily yield the stacks of the threads, and of the tasks unless there are too many."""
    yield from (frames for _, frames in look.stacks)
    for task in tasks.values() if len(tasks) <= _MOST_FOLLOWED else ():
        with contextlib.suppress(Unreadable):
            yield list(map(coroutines.live, coroutines.chain(task.coroutine)))


def _by_place(seen: Mapping[int, _Seen]) -> dict[Hashable, list[int]]:
    """Group tasks by where they stand, with those already followed first, and then the oldest."""
    groups: dict[Hashable, list[int]] = defaultdict(list)
    for address in sorted(seen, key=lambda a: (seen[a].record is None, seen[a].born_at or 0)):
        groups[seen[address].place].append(address)
    return groups


def _name(given: str, stack: list[Frame]) -> str:
    """Add the task's function to a default name, as threading does: `Task-3 (fetch)`."""
    functions = [frame.function for frame in known.user_frames(stack) or stack]
    is_numbered = _NUMBERED.fullmatch(given) and functions
    return f"{given} ({functions[0].rpartition('<locals>.')[2]})" if is_numbered else given


def _marks(
    python: Interpreter, frames: list[LiveFrame], awaited: int
) -> tuple[Hashable, Hashable, Hashable]:
    """Return three fingerprints by which to compare samples of a task.

    They change when it wakes, when the user's variables change, and when integers among those do.
    """
    own = {id(frame) for frame in known.user_frames([live.frame for live in frames])}
    waking: list[Hashable] = [awaited]
    variables: list[Hashable] = []
    integers: list[Hashable] = []
    for live in frames:
        waking.append(live.frame.position)
        for name, value in live.variables.items():
            if id(live.frame) in own:
                variables.append(value if (number := python.number(value)) is None else number)
                integers += [number] if isinstance(number, int) else []
            elif name in _TIMERS and "TimerHandle" in python.type_name(value):
                fields = python.memory.words(value + 16, python.size_of(value) // 8 - 2)
                waking += (python.number(f) if python.kind_of(f) == "float" else f for f in fields)
            else:
                waking.append(value)
    return tuple(waking), tuple(variables), tuple(integers)


def _note_wait(
    look: ProcessSample, locks: LockReader, record: Thread, frames: list[LiveFrame], found: Awaited
) -> None:
    assert record.task
    record.syscall = Syscall(found.call, found.argument, min(found.timeouts, default=None))
    record.lock = locks.named(frames, found.lock)
    record.handoff, record.awaits_channel = found.handoff, found.is_zeromq
    if found.call in ("read", "write") and found.argument is not None:
        record.descriptors = [look.describe(found.argument)]
    elif not found.tasks and (futures := found.executor_futures or found.futures):
        record.handoff = Handoff("future", hex(futures[0]))
        record.task.awaits_executor = bool(found.executor_futures)
        look.futures[record.tid] = found.executor_futures
