"""Sampling a program's tasks as its threads are sampled, without a pause.

Of the tasks that stand at the same lines, only the oldest few are followed from sample to sample.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Hashable, Mapping
from itertools import count

from hangscope import frames as known
from hangscope.memory.coroutines import Coroutines
from hangscope.memory.frames import LiveFrame
from hangscope.memory.reader import UNEXPECTED, Unreadable
from hangscope.model.capture import Frame, Gap, Handoff, Syscall, Task, Thread
from hangscope.patterns import FramePattern
from hangscope.plugins.asyncio import read_loops, read_trails
from hangscope.plugins.asyncio.read_awaits import SLEEP, Awaited, read_awaited, worker_threads
from hangscope.plugins.asyncio.read_census import Census, Seen, places_of
from hangscope.plugins.asyncio.read_schedulers import SchedulerWatch
from hangscope.plugins.asyncio.read_tasks import callbacks_of
from hangscope.plugins.asyncio.read_trails import FEWEST_ALIKE, MOST_FOLLOWED
from hangscope.plugins.sample import ProcessSample
from hangscope.plugins.threads.read_locks import LockReader

_NUMBERED = re.compile(r"Task-(\d+)")
_FUTURE = FramePattern("asyncio/futures.py", "__await__")  # only one in Python has a frame


class TaskWatch:
    def __init__(self) -> None:
        self.records: list[Thread] = []
        self.gaps: list[Gap] = []
        self._census: Census | None = None
        self._tids = count(-1, -1)
        self._others = SchedulerWatch(self._tids)
        self._awaited: dict[int, Awaited] = {}  # by each record of this sample
        self._running: dict[int, tuple[Hashable, float]] = {}  # what each thread is in, since when

    def sample(self, look: ProcessSample, locks: LockReader) -> None:
        """Sample the process's tasks, and add their stacks to `look.stacks`."""
        self._census = census = self._census or Census(look.python)
        self.records, self.gaps, self._awaited = [], [], {}
        for each in look.threads.values():
            each.holds_loop_since = None
        coroutines = Coroutines(look.python)
        census.update(look, coroutines)
        loops = {seen.task.loop for seen in census.seen.values()}
        threads = {loop: t for loop in loops if (t := read_loops.thread_of(look, loop))}
        placed = {a: s for a, s in census.seen.items() if s.place is not None}
        if seen := {a: s for a, s in placed.items() if s.task.loop in threads}:
            self._sample_loops(look, locks, coroutines, threads, seen)
        looping = [
            *threads.values(),
            *(t for t in look.threads.values() if known.loop_start(t.frames)),
        ]
        if census.unread and looping:
            self.gaps.append(census.gap)
            self.records.append(
                read_trails.unread_record(next(self._tids), look.at, looping[0].tid, census.unread)
            )
        taken = {each.first_frame for each in placed.values()}
        self.records += self._others.sample(look, locks, {t.tid for t in looping}, taken)
        self.gaps += self._others.gaps

    def _sample_loops(
        self,
        look: ProcessSample,
        locks: LockReader,
        coroutines: Coroutines,
        threads: Mapping[int, Thread],
        seen: Mapping[int, Seen],
    ) -> None:
        frames_of = {thread.tid: frames for thread, frames in look.read_callers()}
        mains, held, tids = {}, {}, dict[int, int]()
        for loop, thread in threads.items():
            frames = frames_of.get(thread.tid, [])
            own = {a: each.task for a, each in seen.items() if each.task.loop == loop}
            mains[loop] = read_loops.main_tasks(look.python, frames, own)
            active = {
                seen[a].first_frame: a for a, t in own.items() if not (t.awaited or t.exception)
            }
            # A task that runs a nested loop is part of the thread's stack, as is one that holds it.
            start = known.loop_start(thread.frames)
            tids |= {active[f.address]: thread.tid for f in frames[:start] if f.address in active}
            running = next((active[f.address] for f in frames[start:] if f.address in active), None)
            held[loop] = self._holder(look.at, thread, frames[start:], running, seen)
        tids |= {a: thread.tid for loop, thread in threads.items() if (a := held[loop])}
        groups = read_trails.by_place(seen)
        chosen = _choose(groups, seen, [a for own in mains.values() for a in own])
        omitted = read_trails.count_omitted(groups, chosen)
        for address in (address for address in chosen if address not in tids):
            with contextlib.suppress(*UNEXPECTED):
                loop = seen[address].task.loop
                task = Task(
                    threads[loop].tid, seen[address].born_at, omitted=omitted.get(address, 0)
                )
                is_held = held[loop] is not None
                tids[address] = self._follow(look, locks, coroutines, seen[address], task, is_held)
        for loop, thread in threads.items():
            if held[loop] is None:
                thread.awaits = [tids[address] for address in mains[loop] if address in tids]
                self._note_timers(look, loop, thread)
        self._link(look, {a: tid for a, tid in tids.items() if not seen[a].task.exception})

    def _holder(
        self,
        at: float,
        thread: Thread,
        frames: list[LiveFrame],
        running: int | None,
        seen: Mapping[int, Seen],
    ) -> int | None:
        """Return the task that a thread has run since the last sample, or None if there is none.

        Return 0 if it runs a plain callback. Also set `thread.holds_loop_since`.
        """
        stack = thread.frames
        # uvloop's `run_forever` has no frame, and a coroutine's is then the only sign of a task.
        is_in_task = any(live.code.is_coroutine for live in frames)
        if running is None and (is_in_task or 0 < known.loop_start(stack) < len(stack)):
            running = 0
        now = (running, id(seen.get(running or 0))) if running is not None else None
        before, since = self._running.get(thread.tid, (now, at))
        self._running[thread.tid] = now, (since := since if now == before else at)
        thread.holds_loop_since = since if now else None
        return running if now == before else None

    def _follow(
        self,
        look: ProcessSample,
        locks: LockReader,
        coroutines: Coroutines,
        seen: Seen,
        own: Task,
        is_held: bool,
    ) -> int:
        """Add a sample to the task's record, and return that record's id."""
        assert self._census
        python, task = look.python, self._census.finder.read(seen.task.address)
        frames = list(map(coroutines.live, places_of(coroutines, task)))
        frames = [live for live in frames if not _FUTURE.matches(live.frame)]
        is_waiting = bool(task.awaited and callbacks_of(python, task.awaited))
        found = read_awaited(python, frames, task.awaited) if is_waiting else Awaited()
        marks = read_trails.marks_of(python, frames, task.awaited)
        frames = frames[:-1] if frames[1:] and SLEEP.matches(frames[-1].frame) else frames
        if seen.record is None:
            seen.record = Thread(next(self._tids), _name(seen.name, [f.frame for f in frames]))
        is_ready = not (is_waiting or task.exception or is_held)
        record = seen.add_sample(look, frames, marks, is_ready=is_ready)
        record.task, seen.awaited_tasks = own, tuple(found.tasks)
        if task.exception:
            own.exception = python.type_name(task.exception)
            own.message = python.message(task.exception)
        elif is_waiting:
            _note_wait(look, locks, record, frames, found)
        record.runs = list(map(hex, read_loops.mirrors(python, task.address)))
        self.records.append(record)
        self._awaited[record.tid], look.contexts[record.tid] = found, task.context
        return record.tid

    def _note_timers(self, look: ProcessSample, loop: int, thread: Thread) -> None:
        own = {r.tid: r.task for r in self.records if r.task and r.task.loop == thread.tid}
        timed = sum(len(self._awaited[tid].timeouts) for tid in own)
        timers = read_loops.count_timers(look.python, loop)
        if timers is None:
            timers = int(thread.syscall is not None and thread.syscall.wakes_in is not None)
        for task in own.values():
            task.has_foreign_timers |= timers > timed

    def _link(self, look: ProcessSample, tids: Mapping[int, int]) -> None:
        records = {record.tid: record for record in self.records}
        look.tasks |= {address: records[tid] for address, tid in tids.items() if tid in records}
        offloading = [tid for tid, found in self._awaited.items() if found.offloaded]
        workers: dict[int, int] = {}
        with contextlib.suppress(Unreadable):
            workers = worker_threads(look) if offloading else {}
        for record, found in ((record, self._awaited[record.tid]) for record in self.records):
            record.awaits = [tids[task] for task in found.tasks if task in tids]
            record.awaits += [tid for future, tid in workers.items() if future == found.offloaded]
            record.awaits += offloading * found.needs_a_thread
            record.awaits_any = found.is_any or found.needs_a_thread


def _choose(groups: list[list[int]], seen: Mapping[int, Seen], mains: list[int]) -> list[int]:
    chosen = read_trails.choose(groups, mains)
    for address in list(chosen):  # and those for which they were last seen to wait
        awaited = {a: seen[a] for a in seen[address].awaited_tasks if a in seen}
        chosen += (a for own in read_trails.by_place(awaited) for a in own[:FEWEST_ALIKE])
    return list(dict.fromkeys(chosen))[: 4 * MOST_FOLLOWED]


def _name(given: str, stack: list[Frame]) -> str:
    """Add the task's function to a default name, as threading does: `Task-3 (fetch)`."""
    functions = [frame.function for frame in known.user_frames(stack) or stack]
    is_numbered = _NUMBERED.fullmatch(given) and functions
    return f"{given} ({functions[0].rpartition('<locals>.')[2]})" if is_numbered else given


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
