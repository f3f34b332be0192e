"""Capturing a job on many hosts: all sample at once, and the whole decides how long."""

from __future__ import annotations

import contextlib
import statistics
import time
from collections.abc import Callable, Mapping

from msgspec.structs import replace

from hangscope import hostnames
from hangscope.collectors.bootstrap.commands import commands
from hangscope.collectors.hosts import choice, wire
from hangscope.collectors.hosts.failures import Failure
from hangscope.collectors.hosts.fleet import Fleet
from hangscope.collectors.hosts.messages import PROTOCOL, Offer, Report, Request, Threads
from hangscope.collectors.hosts.transport import Transport, users_command
from hangscope.errors import HangscopeError
from hangscope.model.capture import Capture, Gap
from hangscope.model.diagnosis import Diagnosis
from hangscope.plugins.loading import third_party_readers
from hangscope.verdict import (
    diagnose,
    needs_more_samples,
    share_native_stacks,
    without_bystanders,
    worth_comparing,
    worth_pausing,
)
from hangscope.version import __version__

# Seconds of watching after which all hosts report again, while the diagnosis is in doubt.
_REPORTS = (3.6, 5.1, 15.1)
LARGE_JOB_GC = 200_000  # new objects between two collections, each of which looks at all records
_PATIENCE = 120.0  # judging 16,000 ranks keeps us from sending orders for a while


def capture_cluster(
    transport: Transport,
    match: str | None = None,
    remote_command: str | None = None,
    *,
    duration: float | None = None,
    keep_locals: bool = False,
    native: bool = True,
    progress: Callable[[str], None] = lambda _: None,
) -> Capture:
    """Start a collector on each of the transport's hosts, and return their merged capture.

    However this ends, the transport is closed, and with it every collector.
    """
    with contextlib.closing(Fleet(transport, progress, native=native)) as fleet:
        choice.check_pattern(match)
        scope = replace(transport.scope, match=match)
        request = Request(PROTOCOL, scope, _PATIENCE, duration, keep_locals, native, __version__)
        request.plugins = list(map(str, third_party_readers()))
        word = wire.pack(request).decode()
        if remote_command is None:
            command, *transport.without_shell = commands(word, *transport.programs())
        else:
            command = [*users_command(remote_command), "attach", "--serve", word]
        fleet.start(command)
        fleet.gather("finding the job", lambda remote: remote.found)
        chosen = _choose(fleet, request)
        fleet.order(choice.order_for(chosen, fleet.found()))
        capture, diagnosis = _sample(fleet, duration, progress)
        diagnosis = diagnosis or diagnose(capture)
        ranks = worth_comparing(capture, diagnosis)
        wanted: dict[str, Threads] = {p.host: {} for p in capture.processes if p.rank in ranks}
        if wanted := wanted | (worth_pausing(capture, diagnosis) if native else {}):
            fleet.look_closer(wanted, ranks)
    _drop_strays(fleet, chosen)
    if not (capture := fleet.capture()).processes:
        raise fleet.error()
    _note_latecomers(fleet, capture)
    _note_missing_plugins(fleet, request, capture)
    share_native_stacks(capture)
    return without_bystanders(capture)


def _choose(fleet: Fleet, request: Request) -> dict[str, Offer]:
    found = fleet.found()
    try:
        return choice.choose(found, request.scope)
    except HangscopeError as error:
        if unseen := fleet.remotes.keys() - found.keys():
            reason = next(f.problem for name in unseen if (f := fleet.remotes[name].failure))
            cause = f"{error}; {hostnames.fold(unseen)} could not be asked ({reason})"
            raise HangscopeError(cause, error.remedy) from None
        raise


def _sample(
    fleet: Fleet, duration: float | None, progress: Callable[[str], None]
) -> tuple[Capture, Diagnosis | None]:
    """Sample for `duration`, or until the diagnosis needs no more, and return the capture.

    Its diagnosis is returned too, if one was made of that very capture.
    """
    began, least = time.monotonic(), duration or 0.0
    fleet.gather("sampling", lambda r: r.part and r.part.watched >= least, least)
    capture = fleet.capture()
    for due in _REPORTS if duration is None else ():
        going = [r for r in fleet.remotes.values() if r.part and not r.is_done]
        watched = min((remote.part.watched for remote in going if remote.part), default=None)
        if watched is not None and watched >= due:
            continue
        if watched is None:
            break
        if not needs_more_samples(capture, watched, diagnosis := diagnose(capture)):
            return capture, diagnosis
        progress(f"watching {len(going)} hosts for longer")
        fleet.listen(began + due - time.monotonic())
        had = {remote.name: remote.parts for remote in going}
        fleet.order(Report())
        fleet.gather("sampling", lambda remote, had=had: remote.parts > had[remote.name])  # type: ignore[misc]
        capture = fleet.capture()
    return capture, None


def _drop_strays(fleet: Fleet, chosen: Mapping[str, Offer]) -> None:
    """Discard the processes of each host that sampled another program than the chosen job.

    A collector that no order reaches chooses by itself, and may have chosen otherwise.
    """
    for name, remote in fleet.remotes.items():
        if remote.part is None:
            continue
        pids = {process.pid for process in remote.part.capture.processes}
        if name in chosen and pids.isdisjoint(chosen[name].pids):
            problem = "the job could not be told from other programs there"
            remote.part, remote.failure = None, Failure("refused", problem, "name it with --match")
        elif name not in chosen and pids:
            remote.part.capture = Capture(
                [replace(remote.part.capture.hosts[0], pids=[], sites={})]
            )


def _note_latecomers(fleet: Fleet, capture: Capture) -> None:
    """Add a gap for the hosts that were not sampled at the same time as the others.

    A collector that no order reaches begins to sample as soon as it has started.
    """
    alone = {
        name: (remote.found_at, remote.part.watched)
        for name, remote in fleet.remotes.items()
        if remote.part and remote.part.is_unordered and remote.part.capture.processes
    }
    usual = statistics.median_low(start for start, _ in alone.values()) if alone else 0.0
    if late := [name for name, (start, watched) in alone.items() if abs(start - usual) > watched]:
        problem = f"{hostnames.fold(late)}: not sampled at the same time as the other hosts"
        remedy = "if the job still moves, attach again with a longer --duration"
        capture.hosts[0].gaps.append(Gap(problem, remedy))


def _note_missing_plugins(fleet: Fleet, request: Request, capture: Capture) -> None:
    """Add a gap for each plug-in that some of the job's hosts lack, as with --remote-command."""
    busy = {host.name for host in capture.hosts if host.pids}
    found = {name: answer for name, answer in fleet.found().items() if name in busy}
    for plugin in request.plugins:
        if lacking := [name for name in found if plugin not in found[name].plugins]:
            problem = f"{hostnames.fold(lacking)}: the plug-in {plugin} did not run there"
            remedy = "install it beside hangscope there, with all that it imports"
            capture.hosts[0].gaps.append(Gap(problem, remedy))
