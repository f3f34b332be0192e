"""Coordinating the supervisors of one job, so that they act as one.

The first that has a reason calls the others, merges their captures, and decides for all. Where they
share no folder nobody answers, and each decides on its own part.
"""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from hangscope.capturing.saving import remedy_for
from hangscope.collectors.hosts import parts
from hangscope.collectors.hosts.search import process_table
from hangscope.model.capture import Capture, Gap, Incident
from hangscope.watchdog.decisions import Decision
from hangscope.watchdog.mailbox import CaptureRequest, Mailbox, Part
from hangscope.watchdog.same_job import Share

Judge = Callable[[Capture], Decision]

_LISTEN_SECONDS = 1.0
_POLL_SECONDS = 0.2
_HEARING_SECONDS = 4.0  # after which no more supervisors are expected to come
_PART_SECONDS = 45.0  # native stacks take up to 35
_HURRIED_PART_SECONDS = 10.0
_DECISION_SECONDS = 120.0  # beyond that: saving 16,000 ranks to a shared folder takes a while
_HURRIED_DECISION_SECONDS = 15.0
LONGEST_HURRIED_SECONDS = 60.0


class Peers:
    def __init__(
        self,
        out: str,
        find_share: Callable[[], Share],
        rank_pids: Callable[[], set[int]],
        on_call: Callable[[int, CaptureRequest], None],
    ) -> None:
        """Start listening for other supervisors' calls.

        `on_call` is called on another thread, and must lead to a call of `answer`.
        """
        self._out, self._mailbox, self._id = out, Mailbox(Path(out)), os.urandom(6).hex()
        self._find_share, self._rank_pids, self._on_call = find_share, rank_pids, on_call
        self._share = Share()
        self._lock = threading.Lock()
        self._known: set[int] | None = None  # calls that need no further thought
        self._unreadable: dict[int, float] = {}
        self.unanswered: dict[int, CaptureRequest] = {}
        self._hurried_until = 0.0
        self.is_busy = False
        self._was_alone = False  # nobody answered the check that has just been made
        threading.Thread(target=self._listen, daemon=True).start()

    @property
    def has_others(self) -> bool:
        return self._share.has_others

    def hurry(self) -> None:
        """Shorten the waits for other supervisors for a while, as the job may be about to end."""
        self._hurried_until = time.monotonic() + 2 * LONGEST_HURRIED_SECONDS

    @property
    def is_hurried(self) -> bool:
        return time.monotonic() < self._hurried_until

    def _update_share(self) -> Share:
        """Find this supervisor's share of the job again, and return it.

        If ranks have only gone, the earlier share is kept, since crashed ranks tell nothing.
        """
        found, known = self._find_share(), self._share
        is_remnant = found.points in ([], known.points) and not found.ranks - known.ranks
        if not (known.ranks and is_remnant):
            self._share = found
        return self._share

    def _listen(self) -> None:
        """Poll the mailbox for calls, on a thread of its own, since a shared folder can hang."""
        earlier = named = set[int]()
        while True:
            with contextlib.suppress(Exception):  # the watch goes on without the others
                if (pids := self._rank_pids()) == earlier and pids - named:
                    named = pids
                    self._update_share()
                earlier = pids
                if self._share.has_others or not named or not pids & named:
                    self._hear()
            time.sleep(_LISTEN_SECONDS)

    def _hear(self) -> int | None:
        """Take note of new calls. Return the next free number, or None if one is half written."""
        with self._lock:
            numbers, now = self._mailbox.numbers(), time.monotonic()
            self._known = numbers if self._known is None else self._known & numbers
            for number in sorted(numbers - self._known):
                names = self._mailbox.names(number)
                if "call" not in names:
                    if now < self._unreadable.setdefault(number, now) + _HEARING_SECONDS:
                        return None
                elif "decision" not in names:
                    self._consider(number)
                self._known.add(number)
                self._unreadable.pop(number, None)
            return max(numbers, default=0) + 1

    def _consider(self, number: int) -> None:
        call: CaptureRequest | None = self._mailbox.read(number, "call", CaptureRequest)
        if call is None or call.share.allocation != os.environ.get("SLURM_JOB_ID", ""):
            return
        if self._update_share().is_kin(call.share):
            self._mailbox.write(number, f"{self._id}.coming")
            self.unanswered[number] = call
            self._on_call(number, call)

    def hold(self, own: Capture, judge: Judge, *, is_look: bool = False) -> Decision | None:
        """Have the whole job judged, here or by whoever called first, and return the decision.

        None means that the matter is left to another supervisor.
        """
        incident, share = own.hosts[0].incident, self._update_share()
        assert incident
        own.hosts[0].incident = replace(incident, job=share.job)
        was_alone, self._was_alone = self._was_alone and incident.trigger == "stall", False
        if not share.has_others or (was_alone and not is_look):
            return replace(judge(own), rest=0.0)
        try:
            while (number := self._open(CaptureRequest(share, incident.trigger, is_look))) is None:
                if is_look:
                    return None
                number, call = min(self.unanswered.items())
                decision = self.answer(number, own, judge)
                if not call.is_look:
                    return decision
        except OSError as error:
            failure = Gap(f"{self._out} cannot be written in ({error.strerror})", remedy_for(error))
            own.hosts[0].incident = replace(incident, job=share.job, call_failure=failure)
            return judge(own)
        self.is_busy = True
        try:
            others = self._gather(number, share, is_urgent=incident.trigger in ("crash", "signal"))
            self._was_alone = is_look and not others
            whole = _whole([Part(own, process_table()), *others.values()])
            decision = replace(judge(whole), heard=list(others))
            with contextlib.suppress(OSError):
                self._mailbox.close(number, replace(decision, host=own.hosts[0].name))
        finally:
            self.is_busy = False
        return decision

    def _open(self, call: CaptureRequest) -> int | None:
        """Open a call and return its number, or None if another's is to be answered first."""
        while True:
            number = self._hear()
            if self.unanswered:
                return None
            with self._lock:
                if number and self._known is not None and self._mailbox.open(number, call):
                    self._known.add(number)
                    return number
            time.sleep(_POLL_SECONDS)

    def _gather(self, number: int, share: Share, *, is_urgent: bool) -> dict[str, Part]:
        heard: dict[str, Part] = {}
        coming: set[str] = set()
        ranks, began = share.ranks, time.monotonic()
        came_at = began
        while not 0 < share.world_size <= len(ranks):
            time.sleep(_POLL_SECONDS)
            now, is_hurried = time.monotonic(), is_urgent or self.is_hurried
            with contextlib.suppress(OSError):
                names = [name.partition(".") for name in self._mailbox.names(number)]
                if new := {who for who, _, kind in names if kind == "coming"} - coming:
                    coming, came_at = coming | new, now
                for who in {who for who, _, kind in names if kind == "part"} - heard.keys():
                    if part := self._mailbox.read(number, f"{who}.part", Part):
                        heard[who] = part
                        ranks |= part.capture.ranks
            if now > began + (_HURRIED_PART_SECONDS if is_hurried else _PART_SECONDS):
                break
            if now > came_at + _HEARING_SECONDS and coming <= heard.keys():
                break
        return heard

    def answer(self, number: int, own: Capture, judge: Judge) -> Decision | None:
        """Send our capture to the supervisor that called, and return its decision.

        If the capture was wanted for a report and did not get into it, it is judged here.
        """
        call, decision = self.unanswered.pop(number), None
        assert own.hosts[0].incident
        own.hosts[0].incident = replace(own.hosts[0].incident, job=call.share.job)
        self.is_busy = True
        try:
            with contextlib.suppress(OSError):
                if "decision" not in self._mailbox.names(number):
                    self._mailbox.write(number, f"{self._id}.part", Part(own, process_table()))
                decision = self._await_decision(number)
            if call.is_look or (decision and self._id in decision.heard):
                return decision
            return judge(own)
        finally:
            self.is_busy = False

    def _await_decision(self, number: int) -> Decision | None:
        deadline = time.monotonic() + _PART_SECONDS + _DECISION_SECONDS
        while (now := time.monotonic()) < deadline and (names := self._mailbox.names(number)):
            if "decision" in names:
                decision: Decision | None = self._mailbox.read(number, "decision", Decision)
                return decision
            if self.is_hurried:
                deadline = min(deadline, now + _HURRIED_PART_SECONDS + _HURRIED_DECISION_SECONDS)
            time.sleep(max(_POLL_SECONDS, len(names) / 2000))  # all hosts list all hosts' files
        return None


def _whole(all_parts: list[Part]) -> Capture:
    """Merge the supervisors' parts into one capture. The caller's part must come first."""
    tables: dict[str, list[str]] = defaultdict(list)
    for part in all_parts:
        # Machines or containers may have one name, and their PIDs must stay apart.
        alike = tables[name := part.capture.hosts[0].name]
        alike += [part.process_table] * (part.process_table not in alike)
        if index := alike.index(part.process_table):
            parts.named(part.capture, f"{name}~{index + 1}")
    incident = _joint([i for part in all_parts if (i := part.capture.hosts[0].incident)])
    whole = parts.merge(part.capture for part in all_parts)
    whole.hosts = [replace(host, incident=incident) for host in whole.hosts]
    return whole


def _joint(incidents: list[Incident]) -> Incident:
    """Merge the hosts' incidents into one. Progress anywhere counts, by the best measure."""
    measures = {incident.measure for incident in incidents}
    best = next(m for m in ("heartbeat", "collective", "activity") if m in measures)
    latest = min((i for i in incidents if i.measure == best), key=lambda i: i.silence)
    timeout = max(incident.timeout for incident in incidents)
    return replace(latest, trigger=incidents[0].trigger, timeout=timeout, job=incidents[0].job)
