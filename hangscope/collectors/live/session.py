"""One capture of the job on this host, from discovery to the finished record."""

from __future__ import annotations

import datetime
import os
import socket
from collections.abc import Sequence

from msgspec.structs import replace

from hangscope.collectors.live import access, identity, native, pyspy
from hangscope.collectors.live.deadline import map_within
from hangscope.collectors.live.discovery import find_job
from hangscope.collectors.live.helpers import Helpers
from hangscope.collectors.live.observer import Observer, Shared
from hangscope.model import Capture, Gap, Host, Process, Thread

_SAMPLE_DEADLINE = pyspy.DEADLINE + 3
_MOST_LANES = 32


class LiveCapture:
    """The caller decides how often to sample, and whose native stacks are worth a pause."""

    def __init__(self, pids: Sequence[int], helpers: Helpers, keep_locals: bool = False) -> None:
        self._given_pid = pids[0]
        self._captured_at = datetime.datetime.now(datetime.timezone.utc).isoformat("T", "seconds")
        self._members = find_job(pids)
        self._shared = Shared(helpers, keep_locals)
        self._observers = {member.pid: Observer(member, self._shared) for member in self._members}
        self._gaps: dict[int, list[Gap]] = {member.pid: [] for member in self._members}
        self._unresponsive: set[int] = set()
        for member in self._members:
            self._shared.redactor.learn(member.first_environment.items())
            self._shared.redactor.learn(member.environment.items())
            self._shared.redactor.learn_command(member.command)

    def sample(self) -> None:
        observers = [o for pid, o in self._observers.items() if pid not in self._unresponsive]
        lanes = min(4 * len(os.sched_getaffinity(0)), _MOST_LANES)
        results = map_within(_SAMPLE_DEADLINE, Observer.sample, observers, lanes)
        for observer, returned in zip(observers, results, strict=True):
            if not returned:
                self._unresponsive.add(observer.member.pid)

    def read_native_stacks(self, pids: Sequence[int]) -> None:
        """Do this last: a pause wakes threads, which a later sample would take for progress."""
        pausable = []
        for pid in pids:
            if obstacle := self._obstacle_to_pausing(self._observers[pid]):
                self._gaps[pid].append(obstacle)
            else:
                pausable.append(pid)
        for pid, stacks in native.read_native_stacks(pausable, self._shared.helpers).items():
            for tid, thread in self._observers[pid].threads.items():
                thread.native = stacks.threads.get(tid, [])
            if stacks.error:
                remedy = "attach again, or try `gdb -p PID`"
                self._gaps[pid].append(Gap(f"no native stacks: {stacks.error}", remedy))

    def _obstacle_to_pausing(self, observer: Observer) -> Gap | None:
        if observer.tracer:
            problem = f"no native stacks: pid {observer.tracer} is tracing it"
            return Gap(problem, "detach that debugger and attach again")
        if any(thread.samples[-1].state == "D" for thread in observer.threads.values()):
            problem = "no native stacks: it is in uninterruptible sleep (D state)"
            return Gap(problem, f"see why with `sudo cat /proc/{observer.member.pid}/task/*/stack`")
        return None

    def snapshot(self) -> Capture:
        """What has been seen so far, with secrets masked."""
        # Stacks name ranks that discovery could not, such as those still starting.
        identity.assign_roles(self._members)
        redactor, sources = self._shared.redactor, self._shared.sources
        host = Host(
            name=socket.gethostname(),
            captured_at=self._captured_at,
            pids=list(self._observers),
            exited_ranks=identity.exited_ranks(self._members),
            sites={
                redactor.path(file): {
                    line: replace(site, text=redactor.source(site.text))
                    for line, site in list(sites.items())
                }
                for file, sites in list(sources.sites.items())
            },
            gaps=[Gap(redactor.path(gap.problem), gap.remedy) for gap in sources.gaps],
        )
        return Capture([host], [self._process(o, host.name) for o in self._observers.values()])

    def _process(self, observer: Observer, host: str) -> Process:
        member, redactor = observer.member, self._shared.redactor
        return Process(
            host=host,
            pid=member.pid,
            parent=member.stat.parent,
            inner_pid=observer.inner_pid if observer.inner_pid != member.pid else None,
            name=redactor.text(member.stat.name),
            command=redactor.command(member.command),
            environment=redactor.environment(member.environment),
            is_python=member.is_python,
            role=member.role,
            rank=member.rank,
            world_size=member.world_size,
            state=observer.state,
            exit_status=observer.exit_status,
            tracer=observer.tracer,
            threads=[self._thread(thread) for thread in list(observer.threads.values())],
            groups=observer.groups,
            listening=[redactor.text(address) for address in observer.sockets.listening],
            unanswered=observer.sockets.unanswered,
            gaps=[*self._sampling_gaps(observer), *self._gaps[member.pid]],
        )

    def _thread(self, thread: Thread) -> Thread:
        redactor = self._shared.redactor
        samples = [replace(sample) for sample in thread.samples]
        stacks = [
            [
                replace(
                    frame,
                    file=redactor.path(frame.file),
                    locals={name: redactor.path(value) for name, value in frame.locals.items()},
                )
                for frame in stack
            ]
            for stack in thread.stacks
        ]
        return replace(thread, name=redactor.text(thread.name), samples=samples, stacks=stacks)

    def _sampling_gaps(self, observer: Observer) -> list[Gap]:
        member = observer.member
        if observer.state == "ended":
            return [Gap("it ended during the capture", "see the job's log for why")]
        if observer.state == "zombie":
            return []
        if member.pid in self._unresponsive:
            problem = f"reading it got no answer in {_SAMPLE_DEADLINE:g} s"
            return [Gap(problem, f"see why with `sudo cat /proc/{member.pid}/stack`")]
        if not member.is_python:
            if member.role == "launcher" or self._has_python_below(member.pid):
                return []
            problem = "not a Python process, so only its kernel state was read"
            return [Gap(problem, f"see its stacks with `gdb -p {member.pid}`")]
        if member.is_denied:
            return [access.denial(member.pid, self._given_pid)]
        if observer.spy_error and (observer.spy_error.is_final or not member.main_stack):
            reason = self._shared.redactor.text(str(observer.spy_error))
            return [Gap(f"no Python stacks: {reason}", "run `hangscope doctor`")]
        return []

    def _has_python_below(self, pid: int) -> bool:
        children = [member for member in self._members if member.stat.parent == pid]
        return any(child.is_python or self._has_python_below(child.pid) for child in children)
