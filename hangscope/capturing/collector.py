"""The collector that `attach` starts on each host. It takes orders on standard input, answers on
standard output, and ends as soon as either is closed."""

from __future__ import annotations

import contextlib
import os
import signal
import threading
import time
from queue import Empty, SimpleQueue

from msgspec import Struct

from hangscope.capturing.schedule import FEWEST_SAMPLES, interval
from hangscope.collectors.hosts import choice, search, wire
from hangscope.collectors.hosts.messages import (
    PROTOCOL,
    Answer,
    Failed,
    Finish,
    Found,
    Order,
    Part,
    Pulse,
    Report,
    Request,
    Watch,
)
from hangscope.collectors.live.host import describe_host
from hangscope.collectors.live.member import Member
from hangscope.collectors.live.proxy_client import Sampler, sampler_for
from hangscope.errors import HangscopeError
from hangscope.model.capture import Capture, Gap, Host
from hangscope.plugins.loading import third_party_readers
from hangscope.system.helpers import Helpers
from hangscope.version import __version__

_PULSE_SECONDS = 0.5
_UNORDERED_SECONDS = 5.0  # of watching: long enough to overlap with hosts that started later
_LONGEST_UNSENT_SECONDS = 60.0
_SUDO = "add --remote-command 'sudo hangscope', or start the job with `hangscope run`"


class _Version(Struct):
    protocol: int
    version: str = ""


class _Link:
    def __init__(self) -> None:
        self.orders: SimpleQueue[Order | None] = SimpleQueue()  # None: there is no input at all
        self._writing = threading.Lock()
        self._heard_at = time.monotonic()
        self._has_input = True

    def open(self, patience: float) -> None:
        self.send(Pulse())
        threading.Thread(target=self._read, daemon=True).start()
        threading.Thread(target=self._pulse, args=(patience,), daemon=True).start()

    def send(self, answer: Answer | Part) -> None:
        unsent = memoryview(wire.lines(answer))
        with self._writing:
            try:
                while unsent:
                    unsent = unsent[os.write(1, unsent) :]
            except OSError:
                _leave()

    def _read(self) -> None:
        reader, has_heard = wire.Reader(Order), False
        # Not sys.stdin, whose lock a thread must not hold when the interpreter ends.
        with contextlib.suppress(OSError, wire.Garbled), open(0, "rb", closefd=False) as lines:
            for line in lines:
                self._heard_at, has_heard = time.monotonic(), True
                if (order := reader.feed(line)) and not isinstance(order, Pulse):
                    self.orders.put(order)
        if has_heard:
            _leave()
        self._has_input = False
        self.orders.put(None)

    def _pulse(self, patience: float) -> None:
        """Send pulses, and end the collector once its input has been silent for `patience` seconds.

        Only writing shows that the output is closed, and only silence that a link is cut.
        """
        while not self._has_input or time.monotonic() < self._heard_at + patience:
            time.sleep(_PULSE_SECONDS)
            self.send(Pulse())
        _leave()


def _leave() -> None:
    """End the collector from any thread.

    SIGTERM makes the main thread unwind and end its helpers. The alarm is for when it cannot.
    """
    signal.alarm(5)
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
    time.sleep(5)


def serve(word: str, *, needs_same_version: bool = False) -> None:
    """Run the collector for the request that is packed in `word`.

    With `needs_same_version`, exit with 2 if the version differs or a plug-in is missing. The input
    is then left unread, for another collector.
    """
    link = _Link()
    signal.signal(signal.SIGTERM, _end_quietly)
    try:
        wanted = wire.unpack(word.encode(), _Version)
        if needs_same_version and (wanted.protocol, wanted.version) != (PROTOCOL, __version__):
            raise SystemExit(2)
        if wanted.protocol != PROTOCOL:
            raise HangscopeError(f"it has hangscope {__version__}", "leave out --remote-command")
        request: Request = wire.unpack(word.encode(), Request)
        if needs_same_version and not _has_plugins(request):
            raise SystemExit(2)
        link.open(request.patience)
        _collect(request, link)
    except HangscopeError as error:
        link.send(Failed(str(error), error.remedy or ""))
    except Exception as error:
        problem = f"the collector failed ({type(error).__name__}: {error})"
        link.send(Failed(problem, "run `hangscope doctor` there"))
    signal.signal(signal.SIGTERM, signal.SIG_IGN)


def _has_plugins(request: Request) -> bool:
    try:
        return set(request.plugins) <= set(map(str, third_party_readers()))
    except HangscopeError:  # not even the built-in ones
        return False


def _end_quietly(*_: object) -> None:
    """Exit with 0 on SIGTERM, since a scheduler counts any other code as a step that failed."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    raise SystemExit(0)


def _collect(request: Request, link: _Link) -> None:
    programs = search.find_programs(request.scope)
    offers = search.offers_of(programs, request.scope)
    found = Found(os.urandom(6).hex(), search.process_table(), [offer for offer, _ in offers])
    found.plugins = list(map(str, third_party_readers()))
    link.send(found)
    order = link.orders.get()
    watch = order if isinstance(order, Watch) else _own_choice(found, request)
    wanted = [job for offer, job in offers if (offer.key, offer.likeness) in watch.jobs]
    if not wanted or found.collector in watch.excused:
        link.send(Part(Capture([_idle_host(programs)]), 0.0, is_last=True))
    else:
        _watch(wanted[0], request, link, found.collector, is_unordered=order is None)


def _idle_host(jobs: list[list[Member]]) -> Host:
    """Return the record of this host, where the job was not found.

    It is marked as refused if a Python program could not be read, since that may be the job's.
    """
    host = describe_host()
    living = (member for job in jobs for member in job if not member.stat.is_zombie)
    if unread := [member.pid for member in living if member.is_python and not member.command]:
        problem = f"{host.name}: pid {unread[0]} may be the job's, and reading it got no answer"
        host.failure = "refused"
        host.gaps.append(Gap(problem, f"see why with `sudo cat /proc/{unread[0]}/stack` there"))
    return host


def _own_choice(found: Found, request: Request) -> Watch:
    try:
        return choice.order_for(choice.choose({"": found}, request.scope), {"": found})
    except HangscopeError:
        return Watch([])  # `attach` has the offers, and says what is wrong


def _watch(
    job: list[Member], request: Request, link: _Link, name: str, *, is_unordered: bool
) -> None:
    least = request.duration if request.duration is not None else _UNORDERED_SECONDS * is_unordered
    with Helpers() as helpers:
        live = sampler_for(job, helpers, job[0].pid, keep_locals=request.keep_locals)
        began, samples, has_reported = time.monotonic(), 0, False
        next_part = 0.0
        order: Order | None = None
        while not (isinstance(order, Finish) and name in order.threads):
            round_began = time.monotonic()
            live.sample()
            samples, watched = samples + 1, round_began - began
            is_enough = samples >= FEWEST_SAMPLES and watched >= least
            if is_enough and is_unordered:
                break
            if is_enough and (isinstance(order, Report) or not has_reported):
                link.send(Part(_snapshot(live), watched))
                has_reported = True
            elif samples >= FEWEST_SAMPLES and next_part <= watched < (request.duration or 0):
                link.send(Part(_snapshot(live), watched))  # in case this host is lost
                next_part = watched + min(watched, _LONGEST_UNSENT_SECONDS)
            try:
                pause = round_began + interval(watched) - time.monotonic()
                order = link.orders.get(timeout=max(0.0, pause))
            except Empty:
                order = None
        if isinstance(order, Finish):
            live.read_variables(order.variables)
            live.read_native_stacks(order.threads[name])
        else:
            from hangscope.capturing.local import look_closer  # the engine is slow to import

            look_closer(live, live.snapshot(), native=request.native)
        link.send(Part(_snapshot(live), watched, is_last=True, is_unordered=is_unordered))


def _snapshot(live: Sampler) -> Capture:
    capture = live.snapshot()
    for process in capture.processes:
        process.gaps = [
            Gap(gap.problem, _SUDO) if "command -v hangscope" in gap.remedy else gap
            for gap in process.gaps
        ]
    return capture
