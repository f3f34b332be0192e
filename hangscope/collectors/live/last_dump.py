"""Starting py-spy only where a process's Python stacks can have changed."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from hangscope.collectors.spy_format import SpyThread
from hangscope.memory.frames import innermost_frames
from hangscope.memory.objects import Interpreter
from hangscope.system.procfs import ThreadLook

Looks = Mapping[int, ThreadLook]


class LastDump:
    """The latest py-spy dump of one process, which is reused while its threads sleep."""

    def __init__(self) -> None:
        self.tids: list[int] = []  # of the threads that it showed
        self._threads: list[SpyThread] = []
        self._looks: Looks = {}  # these two are from before it was made
        self._frames: list[int] | None = None

    def renewed(
        self,
        looks: Looks,
        python: Interpreter | None,
        dump: Callable[[Interpreter | None], list[SpyThread]],
    ) -> list[SpyThread]:
        """Return the last dump if no Python thread has run since, and else a new one from `dump`.

        The innermost frames are compared too, since a library's thread that was in no dump may have
        entered Python.
        """
        frames = innermost_frames(python) if python else None
        is_still = self.tids and all(self._has_slept(tid, looks) for tid in self.tids)
        is_whole = any(t.locals is not None for thread in self._threads for t in thread.frames)
        if not (is_still and is_whole and frames and frames == self._frames):
            self._threads, self._looks, self._frames = [], looks, frames
            self._threads = dump(python)
        return self._threads

    def _has_slept(self, tid: int, looks: Looks) -> bool:
        """Whether the thread has not run since the last dump.

        Counters of zero prove nothing, since in some sandboxes they stay zero.
        """
        if tid not in looks or tid not in self._looks:
            return False
        then, now = self._looks[tid].sample, looks[tid].sample
        is_same = (then.cpu_ns, then.switches) == (now.cpu_ns, now.switches)
        return is_same and now.switches > 0 and "R" not in (then.state, now.state)
