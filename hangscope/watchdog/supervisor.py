"""`hangscope run`: the job's parent, which passes on everything as if it were not there."""

from __future__ import annotations

import contextlib
import ctypes
import os
import resource
import shutil
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence

from hangscope.collectors.live import discovery
from hangscope.collectors.live.member import Member
from hangscope.collectors.live.table import Table
from hangscope.isolation import callers_environment
from hangscope.system import procfs
from hangscope.system.helpers import Helpers, adopt_orphans
from hangscope.watchdog import address, streams, tree
from hangscope.watchdog.agent import agent
from hangscope.watchdog.incidents import say
from hangscope.watchdog.interrupt import Interrupt
from hangscope.watchdog.monitor import Monitor
from hangscope.watchdog.relay import Bystander
from hangscope.watchdog.settings import Settings
from hangscope.watchdog.spawning import restore_what_python_ignores, run_unwatched, start_job

Job = subprocess.Popen[bytes]

EXIT_HUNG = 124
# Ignored by default, so it is harmless where a scheduler sends it to every process. SIGUSR1 and
# SIGUSR2 are the job's: Lightning and submitit take them to mean "save and requeue".
CAPTURE_SIGNAL = signal.SIGURG
_STOPPING_SIGNALS = (signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU)
_STOP_SECONDS = 5.0  # in which a job that handles one of those may yet stop for it
_CAPTURE_SECONDS = 2.0  # the longest that SIGTERM is held back
_REACTION_SECONDS = 0.5  # between two checks of whether the job reacts to Ctrl+C
_ECHO_SECONDS = 0.05
_LAST_SECONDS = 2.0  # between SIGTERM and SIGKILL, for a job that has had its grace period
_PR_SET_NAME = 15


def run(command: Sequence[str], settings: Settings) -> int:
    """Run the job under the watchdog, and return its exit code, which is negative for a signal."""
    on_child = signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if ignored, the exit code is lost
    # Blocked before any thread starts, so that only the loop below takes them.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())

    def restore_signals() -> None:
        restore_what_python_ignores()
        signal.signal(signal.SIGCHLD, on_child)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    with contextlib.ExitStack() as cleanup:
        try:
            cleanup.enter_context(streams.unblockable_stderr())
            ctypes.CDLL(None).prctl(_PR_SET_NAME, b"hangscope", 0, 0, 0)  # for `pkill -URG`
            listener = _listen(cleanup)
            bystander = cleanup.enter_context(contextlib.closing(Bystander()))
            supervisor = _Supervisor(
                settings, listener, cleanup.enter_context(Helpers()), bystander
            )
            adopt_orphans()
        except Exception as error:
            cleanup.close()
            restore_signals()
            run_unwatched(command, error)
        job = _spawn(command, listener, restore_signals)
        with contextlib.suppress(OSError, ValueError):  # each Python process holds a connection
            most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        with contextlib.suppress(OSError):
            streams.leave_to_job()
        return supervisor.wait(job)


def _listen(cleanup: contextlib.ExitStack) -> socket.socket | None:
    for folder in address.socket_folders(os.urandom(6).hex()):
        cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
        with contextlib.suppress(OSError):
            return address.listen(folder)
    say("no temporary folder is writable, so the job is watched from outside only")
    return None


def _spawn(
    command: Sequence[str], listener: socket.socket | None, prepare: Callable[[], None]
) -> Job:
    environment = callers_environment()
    if listener:
        search_path = [os.path.dirname(agent.__file__), environment.get("PYTHONPATH")]
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, search_path))
        environment[agent.CHANNEL_VARIABLE] = f"{os.getpid()}:{listener.getsockname()}"

    def start(words: Sequence[str]) -> Job:
        return subprocess.Popen(words, env=environment, close_fds=False, preexec_fn=prepare)

    return start_job(command, start)


class _Supervisor:
    _job: Job

    def __init__(
        self,
        settings: Settings,
        listener: socket.socket | None,
        helpers: Helpers,
        bystander: Bystander,
    ) -> None:
        self._settings, self._helpers, self._bystander = settings, helpers, bystander
        self._exit_code: int | None = None
        self._is_hung = False
        self._interrupt: Interrupt | None = None
        self._said_of_interrupt = ""
        self._seen: dict[int, Member] = {}
        self._stop: tuple[int, float] | None = None  # the last stopping signal, and when it came
        self._kill_at: float | None = None  # set once we are ending the job
        self._outcome: int | None = None  # in place of its exit code, where we ended it
        self._monitor = Monitor(settings, listener, helpers, self._members, self._end_hung_job)

    def _own_children(self) -> set[int | None]:
        return {self._bystander.pid, *self._helpers.pids}

    def _members(self, known: Mapping[int, Member]) -> list[Member]:
        return discovery.find_below(os.getpid(), self._own_children, known)

    def _alive(self) -> set[int]:
        return discovery.alive_below(os.getpid(), self._own_children)

    def _end_hung_job(self) -> None:
        self._is_hung = True
        os.kill(os.getpid(), signal.SIGCHLD)  # wakes the loop

    def wait(self, job: Job) -> int:
        self._job = job
        while not self._is_over():
            is_ending = self._kill_at is not None
            seconds = 0.1 if is_ending else _REACTION_SECONDS if self._interrupt else 60.0
            event = signal.sigtimedwait(signal.valid_signals(), seconds)
            if event and _is_for_job(event):
                self._take(event.si_signo)
            self._stop_with_job()
            self._reap()
            if self._kill_at is None and self._is_hung and self._exit_code is None:
                say("ending the job, since it hangs")
                self._end(EXIT_HUNG, self._settings.grace)
            elif self._kill_at is None and self._interrupt:
                self._follow(self._interrupt)
        self._reap()
        self._monitor.finish(self._exit_code)
        if self._outcome is None and self._monitor.has_ended_last_attempt:
            return EXIT_HUNG
        was_forced = self._exit_code in (None, -signal.SIGKILL, -signal.SIGTERM)
        if self._outcome == EXIT_HUNG or (self._outcome and was_forced):
            return self._outcome
        assert self._exit_code is not None
        return self._exit_code

    def _is_over(self) -> bool:
        if self._kill_at is None:
            return self._exit_code is not None and not (self._interrupt and self._alive())
        if time.monotonic() < self._kill_at or not self._alive():
            return not self._alive()
        say("killing what remains of the job")
        tree.force_to_end(self._alive)
        return True

    def _end(self, outcome: int, seconds: float) -> None:
        self._monitor.stand_down()
        self._outcome, self._kill_at = self._outcome or outcome, time.monotonic() + seconds
        if seconds:
            tree.ask_to_end(self._alive())

    def _follow(self, interrupt: Interrupt) -> None:
        grace = self._settings.grace
        if time.monotonic() < interrupt.at + _REACTION_SECONDS or not (alive := self._alive()):
            return
        self._seen = {member.pid: member for member in Table(self._seen).members(alive)}
        interrupt.look(list(self._seen.values()))
        is_late = self._exit_code is not None or time.monotonic() > interrupt.at + grace
        if interrupt.is_over(grace):
            self._interrupt = None
        elif not interrupt.has_reacted and time.monotonic() >= interrupt.reacted_at + grace:
            self._end(-signal.SIGINT, min(grace, _LAST_SECONDS))
        elif not interrupt.has_reacted:
            fate = f"it is killed in {grace:g} s, or on a second Ctrl+C"
            self._say_once(f"the job does not react to Ctrl+C; {fate}")
        elif not interrupt.has_prompted and (is_late or self._said_of_interrupt):
            self._say_once("the job has reacted, and is left alone; a second Ctrl+C kills it")

    def _say_once(self, text: str) -> None:
        if text != self._said_of_interrupt:
            say(text)
        self._said_of_interrupt = text

    def _take(self, number: int) -> None:
        if number == CAPTURE_SIGNAL:
            self._monitor.capture_on_request()
            return
        is_interrupt = number == signal.SIGINT and signal.getsignal(number) != signal.SIG_IGN
        # `timeout`, and wrappers that pass signals on, make two of one.
        is_echo = self._interrupt and time.monotonic() < self._interrupt.at + _ECHO_SECONDS
        if is_interrupt:
            self._monitor.expect_end()
        sampled = self._monitor.capture_before_end() if number == signal.SIGTERM else None
        has_it = self._bystander.also_got(number)
        is_undone = number in _STOPPING_SIGNALS and signal.SIGCONT in signal.sigpending()
        if (is_interrupt and is_echo) or is_undone:
            return
        if is_interrupt and self._interrupt:
            self._end(-signal.SIGINT, 0.0)
        elif is_interrupt:
            self._interrupt = Interrupt(self._job.pid, is_for_group=has_it)
            self._said_of_interrupt = ""
        if sampled and not has_it:
            sampled.wait(_CAPTURE_SECONDS)
        if not has_it and self._exit_code is None:
            tree.send([self._job.pid], number)
        if number in _STOPPING_SIGNALS:
            self._stop = number, time.monotonic()
        elif number == signal.SIGCONT:
            self._stop = None

    def _stop_with_job(self) -> None:
        """Stop this process too once the job has stopped for a signal, so that the shell sees it.

        It must not stop sooner: if the job went on instead, nobody would resume it.
        """
        if not self._stop or time.monotonic() > self._stop[1] + _STOP_SECONDS:
            return
        job, number = procfs.stat(self._job.pid), self._stop[0]
        if job and job.state == "T" and signal.SIGCONT not in signal.sigpending():
            self._stop = None
            signal.raise_signal(number)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
            signal.pthread_sigmask(signal.SIG_BLOCK, [number])

    def _reap(self) -> None:
        """Reap the job and its orphans. Helpers are left to whoever started them."""
        own = os.getpid()
        listings = (
            procfs.read(f"/proc/{own}/task/{t}/children")
            for t in procfs.numbered(f"/proc/{own}/task")
        )
        children = {int(pid) for listing in listings for pid in listing.split()}
        self._exit_code = self._job.poll()
        for pid in children - {self._job.pid} - self._own_children():
            with contextlib.suppress(ChildProcessError):
                os.waitpid(pid, os.WNOHANG)


def _is_for_job(event: signal.struct_siginfo) -> bool:
    """Return whether a signal is meant for the job.

    The kernel's SIGCHLD is not, nor is a signal that we caused, as by a write to a closed pipe.
    """
    is_from_kernel = event.si_code > 0
    return event.si_pid != os.getpid() and not (event.si_signo == signal.SIGCHLD and is_from_kernel)


def exit_as(code: int) -> None:
    """End as the job did, so that a shell or scheduler sees the same signal."""
    if code < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with contextlib.suppress(OSError, ValueError):
            signal.signal(-code, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-code])
        signal.raise_signal(-code)
    raise SystemExit(code if code >= 0 else 128 - code)
