"""Sampling the tasks of any scheduler other than asyncio, such as trio, gevent or Twisted.

No scheduler's own records are read. Its tasks are the suspended greenlets, and the suspended
coroutines that no other awaits, among the objects that the garbage collector tracks.
"""

from __future__ import annotations

import contextlib
import re
import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from msgspec.structs import replace

from hangscope import frames as known
from hangscope.memory.coroutines import Coroutines, Place
from hangscope.memory.frames import LiveFrame
from hangscope.memory.greenlets import Greenlets
from hangscope.memory.objects import Interpreter
from hangscope.memory.reader import UNEXPECTED, Unreadable
from hangscope.memory.tracked import tracked_objects
from hangscope.model.capture import Frame, Gap, Task, Thread
from hangscope.patterns import bare_name
from hangscope.plugins.asyncio import read_trails
from hangscope.plugins.asyncio.read_suspensions import gaps_in, is_in_event_loop, note_suspensions
from hangscope.plugins.asyncio.read_trails import MOST_FOLLOWED, Trail
from hangscope.plugins.sample import ProcessSample
from hangscope.plugins.threads.read_locks import LockReader

_MOST_OBJECTS, _NEWEST_OBJECTS, _SECONDS = 2_000_000, 10_000, 2.5
_REST = 20  # times as long as a whole search took, before the next
_MOST_TASKS = 20_000
_PACKAGE = re.compile(r"-packages/(\w+)")
_BEGINNINGS = ("<module>", "_run_module_as_main", "_bootstrap")  # of a stack that is no greenlet's
_DRIVES_GENERATORS = "twisted"  # with `inlineCallbacks`


@dataclass(slots=True, kw_only=True)
class _Found(Trail):
    places: list[Place]
    thread: Thread


class SchedulerWatch:
    def __init__(self, tids: Iterator[int]) -> None:
        self.gaps: list[Gap] = []
        self._tids = tids
        self._schedulers: dict[int, str] = {}  # the package that each such thread is in
        self._polling: set[int] = set()  # those that run an event loop, and so coroutines
        self._objects: dict[int, int] = {}  # that may be tasks, with their types
        self._trails: dict[int, _Found] = {}
        self._born: dict[int, float] = {}
        self._followed: list[int] = []
        self._records: list[Thread] = []  # that the last sample read
        self._is_whole = False  # some search has seen every object
        self._search_due = 0.0

    def sample(
        self, look: ProcessSample, locks: LockReader, loops: Collection[int], taken: Collection[int]
    ) -> list[Thread]:
        """Return the tasks' records. asyncio has the threads `loops` and the frames `taken`."""
        self.gaps = []
        if not (threads := self._scheduling(look, loops)):
            return []
        coroutines, greenlets = Coroutines(look.python), Greenlets(look.python)
        self._search(look, greenlets)
        runner = next((thread for thread in threads if thread.tid in self._polling), None)
        stacks = self._suspended(look, runner, coroutines, greenlets)
        if not self._born.keys().isdisjoint(stacks):  # a call that just ended looks like a new task
            again = self._suspended(look, runner, coroutines, greenlets)
            stacks = {address: again[address] for address in stacks if address in again}
        tasks = {a: s for a, s in stacks.items() if s[1][0].frame not in taken}
        followed = self._follow(look, coroutines, self._of_program(look.at, coroutines, tasks))
        for thread in threads:
            own = [(r, frames) for r, frames in followed if r.task and r.task.loop == thread.tid]
            note_suspensions(look, locks, thread, own)
        records, package = [r for r, _ in followed], self._schedulers[threads[0].tid]
        self.gaps += gaps_in(records, package)
        self._records, records = records, [*records, *self._passing(look.at, records)]
        if limit := self._limit(greenlets):
            remedy = "print their stacks from inside the job"
            self.gaps.append(Gap(f"tasks of {package} may be missing: {limit}", remedy))
            records.append(read_trails.unread_record(next(self._tids), look.at, threads[0].tid))
        return records

    def _passing(self, at: float, records: list[Thread]) -> Iterator[Thread]:
        """Yield, for one more sample, the waking tasks that were missed, as one that runs is."""
        read = {record.tid for record in records}
        for record in self._records:
            if record.tid not in read and len({s.switches for s in record.samples}) > 1:
                last = record.samples[-1]
                record.samples.append(replace(last, at=at, switches=last.switches + 2))
                yield record

    def _scheduling(self, look: ProcessSample, loops: Collection[int]) -> list[Thread]:
        """Return the threads that were seen in a greenlet, or in an event loop of another kind."""
        for thread, frames in look.stacks:
            if thread.task or thread.syscall is None:  # a running thread's stack may be cut short
                continue
            stack = thread.frames
            if thread.tid not in loops and is_in_event_loop(look.python, thread, frames[-1]):
                self._polling.add(thread.tid)
                stack = stack[::-1]
            elif bare_name(stack[0]) in _BEGINNINGS or not look.python.module("greenlet"):
                continue
            earlier = self._schedulers.get(thread.tid, "its scheduler")
            self._schedulers[thread.tid] = next(filter(None, map(_package, stack)), earlier)
        threads = (thread for thread in look.threads.values() if thread.tid in self._schedulers)
        return sorted(threads, key=lambda thread: thread.tid)

    def _search(self, look: ProcessSample, greenlets: Greenlets) -> None:
        """Find the objects that may be tasks: among all now and then, and else the newest."""
        python, began = look.python, time.monotonic()
        is_due = began >= self._search_due
        found, is_whole = tracked_objects(
            python, _MOST_OBJECTS if is_due else _NEWEST_OBJECTS, _SECONDS
        )
        kinds = ["coroutine", *["generator"] * (_DRIVES_GENERATORS in self._schedulers.values())]
        for kind, addresses in found.items():
            if _type_name(python, kind) in kinds or greenlets.is_type(kind):
                new = (a for a in addresses if self._is_whole and a not in self._objects)
                self._born |= dict.fromkeys(new, look.at)
                self._objects |= dict.fromkeys(addresses, kind)
        self._is_whole |= is_whole
        if is_due:
            self._search_due = began + _REST * (time.monotonic() - began)

    def _suspended(
        self,
        look: ProcessSample,
        runner: Thread | None,
        coroutines: Coroutines,
        greenlets: Greenlets,
    ) -> dict[int, tuple[Thread, list[Place]]]:
        """Return the thread and the stack of each task. `runner` gets all the coroutines."""
        stacks, memory = {}, look.python.memory
        is_greenlet = {kind: greenlets.is_type(kind) for kind in set(self._objects.values())}
        for address, kind in list(self._objects.items())[:_MOST_TASKS]:
            # An object that is freed keeps its type for a while, but is no longer linked.
            head = memory.words_or_none(address - 16, 4)
            if not (head and head[0] and head[3] == kind):
                for table in (self._objects, self._trails, self._born):
                    table.pop(address, None)
                continue
            with contextlib.suppress(Unreadable):
                if not is_greenlet[kind]:
                    if runner and coroutines.is_suspended(address):
                        stacks[address] = runner, coroutines.chain(address)
                elif found := greenlets.read(address, coroutines):
                    owner = _owner(look, found.stack)
                    if owner and owner.tid in self._schedulers:
                        stacks[address] = owner, found.places
        inner = {place.frame for _, places in stacks.values() for place in places[1:]}
        return {a: s for a, s in stacks.items() if s[1] and s[1][0].frame not in inner}

    def _of_program(
        self, at: float, coroutines: Coroutines, tasks: dict[int, tuple[Thread, list[Place]]]
    ) -> dict[int, _Found]:
        """Keep the tasks that run the user's code, or else any package's but the scheduler's."""
        own, installed, kinds = dict[int, _Found](), dict[int, _Found](), {}
        has_turnover = any(address not in tasks for address in self._followed)
        for address, (thread, places) in tasks.items():
            with contextlib.suppress(Unreadable):
                if (place := tuple([each[1:] for each in places])) not in kinds:
                    stack = list(map(coroutines.frame, places))
                    packages = set(map(_package, stack)) - {"", self._schedulers[thread.tid]}
                    kinds[place] = (
                        own if known.has_own_code(stack) else installed if packages else {}
                    )
                earlier = self._trails.get(address) or Trail(None, place)
                if has_turnover and not earlier.record and earlier.place != place:
                    self._born[address] = at  # it has taken over from one that ended, so is as new
                found = _Found(self._born.get(address), place, places=places, thread=thread)
                found.record, found.marks = earlier.record, earlier.marks
                kinds[place][address] = self._trails[address] = found
        return own or installed

    def _follow(
        self, look: ProcessSample, coroutines: Coroutines, tasks: dict[int, _Found]
    ) -> list[tuple[Thread, list[LiveFrame]]]:
        groups, records = read_trails.by_place(tasks), []
        chosen = self._followed = read_trails.choose(groups)[: 4 * MOST_FOLLOWED]
        omitted = read_trails.count_omitted(groups, chosen)
        for address, found in ((address, tasks[address]) for address in chosen):
            with contextlib.suppress(*UNEXPECTED):
                frames = list(map(coroutines.live, found.places))
                marks = read_trails.marks_of(look.python, frames)
                (first, *_) = known.user_frames([f.frame for f in frames]) or [frames[0].frame]
                name = "main" if first.function == "<module>" else bare_name(first)
                found.record = found.record or Thread(next(self._tids), name)
                # A sleep of the user's own has no frames, as in a thread.
                call = known.blocking_frames([live.frame for live in frames])
                is_asleep = 0 < len(call) < len(frames) and bare_name(call[0]) == "sleep"
                record = found.add_sample(
                    look, frames[: -len(call)] if is_asleep else frames, marks
                )
                record.task = Task(found.thread.tid, found.born_at, omitted=omitted.get(address, 0))
                record.task.scheduler = self._schedulers[found.thread.tid]
                records.append((record, frames))
        return records

    def _limit(self, greenlets: Greenlets) -> str:
        if not greenlets.is_readable:
            return "greenlet is read from version 2 on"
        if len(self._objects) > _MOST_TASKS:
            return f"the limit is {_MOST_TASKS:,} coroutines and greenlets"
        return "" if self._is_whole else f"its objects could not all be searched in {_SECONDS} s"


def _type_name(python: Interpreter, kind: int) -> str:
    with contextlib.suppress(Unreadable):
        return python.name_of_type(kind)
    return ""


def _package(frame: Frame) -> str:
    return found[1] if (found := _PACKAGE.search(frame.file)) else ""


def _owner(look: ProcessSample, stack: int) -> Thread | None:
    """Return the thread whose native stack has an address.

    A thread's ident lies just above its stack, and the main thread's stack lies above all.
    """
    if above := [ident for ident in look.threads if ident > stack]:
        return look.threads[min(above)]
    return next((thread for thread in look.threads.values() if thread.tid == look.pid), None)
