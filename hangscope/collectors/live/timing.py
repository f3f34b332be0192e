"""Following where one rank's time goes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from hangscope.collectors.live.profiler import Profiler, RankProfiler
from hangscope.collectors.redact import Redactor
from hangscope.frames import user_frames
from hangscope.memory.reader import Memory
from hangscope.model.capture import Frame, Thread
from hangscope.model.timing import History, Line, Profile
from hangscope.plugins.torch.facts import C10D
from hangscope.plugins.torch.read import TorchWorld
from hangscope.plugins.torch.read_history import HistoryReader
from hangscope.plugins.torch.read_recorder import Recorder


class TimeWatch:
    def __init__(self) -> None:
        self._reader = HistoryReader()
        self._profiler: RankProfiler | None = None
        self._polled: Sequence[Recorder] = ()
        self._history: History | None = None
        self._profile: Profile | None = None

    def sample(
        self,
        pid: int,
        world: TorchWorld,
        recorders: Sequence[Recorder],
        threads: Mapping[int, Thread],
        profiler: Profiler,
    ) -> None:
        """Read the rank's history of operations, and start or update its profile.

        `threads` are keyed by `threading.get_ident()`.
        """
        self._history = self._reader.read(recorders, world.size)
        # A rank on NCCL runs on while its operations are under way.
        is_blocking = not any(group.is_queued for group in world.groups.values())
        self._polled = recorders if is_blocking else ()
        own = [(ident, thread) for ident, thread in threads.items() if user_frames(thread.frames)]
        if self._profiler:
            self._profile = self._profiler.profile()
        elif own and (self._history or any(map(_may_advance, threads.values()))):
            ident, thread = min(own, key=lambda o: (o[1].tid != pid, not C10D.find(o[1].frames)))
            self._profiler = RankProfiler(pid, thread.tid, ident, self._poll)
            profiler.ranks.append(self._profiler)

    def _poll(self, memory: Memory) -> bool:
        return self._reader.poll(self._polled, memory)

    @property
    def frames(self) -> list[Frame]:
        """The frames of all source lines that the profile and the history name."""
        lines = [spot.line for spot in self._profile.spots] if self._profile else []
        lines += filter(None, (kind.line for kind in self._history.kinds)) if self._history else ()
        return [Frame(line.file, line.line, line.function) for line in set(lines)]

    def records(self, redactor: Redactor) -> tuple[History | None, Profile | None]:
        def masked(line: Line) -> Line:
            return replace(line, file=redactor.path(line.file))

        history, profile = self._history, self._profile
        if history:
            kinds = [replace(kind, line=kind.line and masked(kind.line)) for kind in history.kinds]
            history = replace(history, kinds=kinds)
        if profile:
            profile = replace(
                profile, spots=[replace(s, line=masked(s.line)) for s in profile.spots]
            )
        return history, profile


def _may_advance(thread: Thread) -> bool:
    return len({(sample.cpu_ns, sample.switches) for sample in thread.samples}) > 1
