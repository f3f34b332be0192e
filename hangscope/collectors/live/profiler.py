"""Profiling each rank by reading its main thread's stack many times a second, with no pause."""

from __future__ import annotations

import contextlib
import random
import threading
import time
import weakref
from collections.abc import Callable, Hashable, Sequence

from hangscope.frames import blocking_frames, user_frames
from hangscope.memory.frames import thread_states
from hangscope.memory.objects import Interpreter
from hangscope.memory.process import ProcessMemory
from hangscope.memory.reader import UNEXPECTED, Memory
from hangscope.memory.running import StackSampler
from hangscope.model.capture import Frame
from hangscope.model.timing import Line, Occupation, Profile, Spot
from hangscope.patterns import FramePattern, bare_name
from hangscope.plugins.torch.facts import C10D, OPERATIONS
from hangscope.system import procfs

_INTERVAL = 0.015
_MOST_TICKS, _NO_SPOT = 4000, 255
_LOADER = FramePattern("torch/utils/data/dataloader.py")


class RankProfiler:
    def __init__(self, pid: int, tid: int, ident: int, poll: Callable[[Memory], bool]) -> None:
        """`poll` says whether the rank is held in a collective, which its stack may not show."""
        self._pid, self._tid, self._ident, self._poll = pid, tid, ident, poll
        self._memory = ProcessMemory(pid)
        self._glances: StackSampler | None = None
        self._spots: dict[Spot, int] = {}
        self._known: dict[Hashable, int] = {}
        self._ticks = bytearray()
        self._every = self._count = 1
        self._began, self._starved = time.monotonic(), procfs.starved_seconds(pid, tid)

    def glance(self) -> None:
        """Read the thread's stack once, and record its line and what it is doing there."""
        self._count += 1
        tick = _NO_SPOT
        with contextlib.suppress(OSError, *UNEXPECTED), self._memory as memory:
            if self._glances is None:
                python = Interpreter(memory)
                self._glances = StackSampler(
                    python, thread_states(python, [self._ident])[self._ident]
                )
            is_held, stack = self._poll(memory), self._glances.stack()
            state = is_held, self._glances.is_collecting_garbage
            if (key := (*state, *map(id, stack))) not in self._known:
                self._known[key] = self._number(stack, *state)
            tick = self._known[key]
        if self._count % self._every == 0:
            self._ticks.append(tick)
        if len(self._ticks) > _MOST_TICKS:
            self._ticks, self._every = self._ticks[::2], 2 * self._every

    def _number(self, stack: list[Frame], is_held: bool, is_collecting: bool) -> int:
        if not (own := user_frames(stack)):
            return _NO_SPOT
        line = Line(own[-1].file, own[-1].line, own[-1].function)
        spot = Spot(line, _occupation(blocking_frames(stack), is_held, is_collecting))
        if spot not in self._spots and len(self._spots) == _NO_SPOT:
            return _NO_SPOT
        return self._spots.setdefault(spot, len(self._spots))

    def profile(self) -> Profile:
        seconds = time.monotonic() - self._began
        starved = max(procfs.starved_seconds(self._pid, self._tid) - self._starved, 0) / seconds
        return Profile(list(self._spots), bytes(self._ticks), round(seconds, 3), round(starved, 3))


def _occupation(library: Sequence[Frame], is_held: bool, is_collecting: bool) -> Occupation:
    if is_collecting:
        return "garbage"
    called = next((OPERATIONS.get(bare_name(f)) for f in library if C10D.matches(f)), None)
    if called in ("send", "recv", "transfer", "monitored_barrier"):
        return "transfer"
    if _LOADER.find(library):
        return "loader"
    return "collective" if called or is_held else "work"


class Profiler:
    """Samples all of its `ranks` on a background thread, which ends when this object is freed."""

    def __init__(self) -> None:
        self.ranks: list[RankProfiler] = []
        threading.Thread(target=_run, args=(weakref.ref(self),), daemon=True).start()


def _run(reference: weakref.ref[Profiler]) -> None:
    while profiler := reference():
        began, ranks = time.thread_time(), list(profiler.ranks)
        del profiler
        for rank in ranks:
            rank.glance()
        # Sleep unevenly, so as not to fall in step with the job, and use at most a fifth of a core.
        time.sleep(max(_INTERVAL * random.uniform(0.6, 1.4), 4 * (time.thread_time() - began)))
