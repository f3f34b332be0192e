"""Capturing a job on this host."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from hangscope.capturing.schedule import FEWEST_SAMPLES, interval
from hangscope.errors import HangscopeError, require_linux
from hangscope.model.capture import Capture
from hangscope.verdict import (
    diagnose,
    is_proven_by_records,
    lacks_starting_ranks,
    needs_more_samples,
    share_native_stacks,
    without_bystanders,
    worth_comparing,
    worth_pausing,
)

if TYPE_CHECKING:
    from hangscope.collectors.live.proxy_client import Sampler


def capture_job(
    pids: Sequence[int],
    *,
    duration: float | None = None,
    keep_locals: bool = False,
    native: bool = True,
    progress: Callable[[str], None] = lambda _: None,
) -> Capture:
    """Find the job of `pids` on this host, sample it, and return the capture.

    `duration` fixes how long to watch; by default that depends on what is seen.
    """
    require_linux()
    from hangscope.collectors.live.discovery import find_job
    from hangscope.collectors.live.proxy_client import sampler_for
    from hangscope.system.helpers import Helpers

    with Helpers() as helpers:
        progress("finding the job")
        members = find_job(pids)
        for may_begin_again in (True, False):
            live = sampler_for(members, helpers, pids[0], keep_locals=keep_locals)
            capture = _watch(live, duration, progress)
            if not (may_begin_again and lacks_starting_ranks(capture)):
                break
            # A rank that was started after the search would pass for one that never came.
            known = {member.pid: member for member in members}
            try:
                members = find_job(pids, known)
            except HangscopeError:  # the job has ended meanwhile
                break
            if all(member.pid in known for member in members if member.role == "rank"):
                break
        progress("variables and native stacks")
        look_closer(live, capture, native=native)
        share_native_stacks(capture := live.snapshot())
        for process in capture.processes:
            process.is_target = process.pid in pids
        return without_bystanders(capture)


def look_closer(live: Sampler, capture: Capture, *, native: bool) -> None:
    """Read the variables and native stacks that may explain what a capture of this host shows."""
    diagnosis = diagnose(capture)
    live.read_variables(worth_comparing(capture, diagnosis))
    for threads in worth_pausing(capture, diagnosis).values() if native else ():
        live.read_native_stacks(threads)


def _watch(live: Sampler, duration: float | None, progress: Callable[[str], None]) -> Capture:
    began, samples = time.monotonic(), 0
    while True:
        round_began = time.monotonic()
        live.sample()
        capture, samples, watched = live.snapshot(), samples + 1, round_began - began
        progress(f"sample {samples} of {len(capture.processes)} processes")
        if duration is None and 1 < samples < FEWEST_SAMPLES and is_proven_by_records(capture):
            return capture
        if samples >= FEWEST_SAMPLES and not (
            needs_more_samples(capture, watched) if duration is None else watched < duration
        ):
            return capture
        time.sleep(max(0.0, round_began + interval(watched) - time.monotonic()))
