"""What each of a program's threads waits for and holds, from its memory: live, or in a core."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from hangscope import frames as known
from hangscope.memory.frames import LiveFrame, live_frames, thread_states
from hangscope.memory.handlers import handled_exception, handled_signal
from hangscope.memory.objects import Interpreter
from hangscope.memory.reader import UNEXPECTED
from hangscope.model.capture import Thread
from hangscope.plugins.plugin import Readers
from hangscope.plugins.sample import ProcessSample
from hangscope.plugins.threads import read_handoffs
from hangscope.plugins.threads.facts import LIMITER
from hangscope.plugins.threads.read_flags import note_flags
from hangscope.plugins.threads.read_locks import LockReader
from hangscope.plugins.threads.read_pools import note_executors, note_limiter
from hangscope.plugins.threads.read_workers import WorkerReader, note_error

MOST_THREADS = 512
_MOST_SURROUNDINGS = 8

Stacks = list[tuple[Thread, list[LiveFrame]]]


class Started(NamedTuple):
    ident: int
    name: str | None
    is_daemon: bool


def started_threads(python: Interpreter) -> dict[int, Started]:
    """Return the threads that `threading` knows, by the ids that the kernel gave them."""
    found = {}
    with contextlib.suppress(*UNEXPECTED):
        for key, address in python.items(python.module("threading")["_active"]):
            fields = python.attributes(address)
            tid, ident = python.integer(fields["_native_id"]), python.integer(key)
            name, is_daemon = python.string(fields["_name"]), python.is_true(fields["_daemonic"])
            found[tid or 0] = Started(ident or 0, name, is_daemon)
    return found


def read_stacks(python: Interpreter, threads: Mapping[int, Thread]) -> Stacks:
    """Read the live frames of the threads that still stand where their records say.

    `threads` is keyed by `threading.get_ident()`.
    """
    stacks: Stacks = []
    daemons = {started.ident for started in started_threads(python).values() if started.is_daemon}
    with contextlib.suppress(*UNEXPECTED):
        states = thread_states(python, list(threads))
        # Keep the rarest stacks: a thread that holds up many others stands apart from them.
        places = {ident: tuple(f.position for f in threads[ident].frames) for ident in states}
        alike = Counter(places.values())
        chosen = set(sorted(states, key=lambda ident: -alike[places[ident]])[-MOST_THREADS:])
        for ident, state in (pair for pair in states.items() if pair[0] in chosen):
            threads[ident].is_daemon = ident in daemons
            if frames := live_frames(python, state, threads[ident].frames):
                stacks.append((threads[ident], frames))
    return stacks


def note_waits(stacks: Stacks, locks: LockReader, *, wants_holds: bool = False) -> None:
    """Note in each thread's record what it waits for, holds and serves.

    Holds are read only if a thread here waits for a lock, or with `wants_holds`, which says that
    one in another process does.
    """
    for thread, frames in stacks:
        with contextlib.suppress(*UNEXPECTED):
            if thread.syscall and thread.syscall.name == "futex" and not thread.task:
                thread.lock = locks.wanted(frames, thread.syscall)
                if thread.lock is None:
                    thread.handoff = read_handoffs.awaited(locks.python, frames)
                if not (thread.lock or thread.handoff):
                    thread.lock = locks.of_extension(thread, thread.syscall)
    keys = {thread.handoff.key for thread, _ in stacks if thread.handoff}
    wants_holds |= any(thread.lock for thread, _ in stacks)
    for thread, frames in stacks:
        with contextlib.suppress(*UNEXPECTED):
            may_hold = wants_holds and not (thread.task and thread.task.exception)
            thread.holds = locks.held(frames, thread.lock) if may_hold else []
            thread.serves = read_handoffs.served(frames, keys)
            read_handoffs.note_tasks(locks.python, thread, frames, keys)


def note_surroundings(sample: ProcessSample) -> None:
    """Note the workers, pools and flags around the waits of a few threads that stand still."""
    standing = [pair for pair in sample.stacks if _stands_still(pair[0], sample.pid)]
    turns: Counter[object] = Counter()

    def turn(pair: tuple[Thread, list[LiveFrame]]) -> int:
        turns[place := tuple(frame.position for frame in pair[0].frames)] += 1
        return turns[place]

    limiters, workers = {}, WorkerReader(sample)
    for thread, frames in sorted(standing, key=turn)[:_MOST_SURROUNDINGS]:
        with contextlib.suppress(*UNEXPECTED):
            workers.note(thread, frames)
        for note in (note_limiter, note_flags, note_error):
            with contextlib.suppress(*UNEXPECTED):
                note(sample, thread, frames)
        if (awaited := thread.handoff or thread.lock) and (limiter := thread.fact(LIMITER)):
            limiters[awaited.key] = limiter
    for thread, _ in standing:
        if (awaited := thread.handoff or thread.lock) and awaited.key in limiters:
            thread.note(LIMITER, limiters[awaited.key])


def _stands_still(thread: Thread, pid: int) -> bool:
    """Return whether the user's thread stands where it did before, and not in torch or the like."""
    stacks = [sample.stack for sample in thread.samples[-2:]]
    is_users = thread.tid == pid or known.has_own_code(thread.frames)
    is_needed = is_users or bool(thread.task and (thread.handoff or thread.awaits))
    if not (is_needed and len(stacks) == 2 and stacks[0] == stacks[1]):
        return False
    innermost = thread.frames[-1].file
    return not (known.is_library(innermost) and known.package_of(innermost))


def note_handlers(sample: ProcessSample) -> None:
    """Note the exception or signal that the main thread is handling, if it stands still."""
    for thread, frames in sample.stacks:
        if thread.tid == sample.pid and len({s.stack for s in thread.samples[-2:]}) == 1:
            ident = next(ident for ident, own in sample.threads.items() if own is thread)
            state = thread_states(sample.python, [ident])[ident]
            thread.handling = handled_exception(sample.python, state)
            for frame in known.user_frames(thread.handling.frames) if thread.handling else ():
                sample.site(frame)
            thread.signal = handled_signal(sample.python, frames)


READERS = Readers(
    threads=[note_executors, note_surroundings, note_handlers], ignored_errors=UNEXPECTED
)
