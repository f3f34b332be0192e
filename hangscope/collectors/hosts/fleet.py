"""Talking to the collectors on all hosts for `attach`. No host can hold up the rest for long."""

from __future__ import annotations

import contextlib
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from queue import Empty
from typing import TYPE_CHECKING

from msgspec.structs import astuple, replace

from hangscope import hostnames
from hangscope.collectors.hosts import failures, parts, wire
from hangscope.collectors.hosts.failures import Failure
from hangscope.collectors.hosts.messages import (
    Bare,
    Failed,
    Finish,
    Found,
    Order,
    Part,
    Pulse,
    Received,
    Threads,
    UnreadPart,
)
from hangscope.collectors.hosts.remote import Remote
from hangscope.collectors.hosts.transport import Ended, Event, Gone, Transport, allow_many_files
from hangscope.errors import HangscopeError
from hangscope.model.capture import Capture, Host
from hangscope.model.codec import DAMAGE
from hangscope.model.ranks import RankSet
from hangscope.model.sharing import ProcessDecoder

if TYPE_CHECKING:
    from hangscope.collectors.hosts.uploader import Uploader

_PULSE_SECONDS = 2.0
_REVIEW_SECONDS = 0.05
_LONGEST_STAGE = 45.0  # beyond the timeout, for a host that is alive; native stacks take up to 35


class Fleet:
    def __init__(
        self, transport: Transport, progress: Callable[[str], None], *, native: bool = True
    ) -> None:
        self.remotes: dict[str, Remote] = {}
        self._transport, self._progress = transport, progress
        self._told_at = self._joined_at = time.monotonic()
        self._native, self._decoder = native, ProcessDecoder()
        self._uploader: Uploader | None = None

    def close(self) -> None:
        self._transport.close()
        if self._uploader:
            self._uploader.close()

    def start(self, command: Sequence[str]) -> None:
        allow_many_files()
        self._transport.start(command)
        self.order(Pulse())  # by which a collector knows that orders reach it

    def order(self, order: Order) -> None:
        self._transport.tell(wire.lines(order))
        self._told_at = time.monotonic()

    def look_closer(self, wanted: Mapping[str, Threads], ranks: RankSet) -> None:
        """Have these hosts unwind their `wanted` threads, and read the variables of `ranks`.

        Each host is sent only its own list, and those of the hosts that share its input.
        """
        audiences: dict[Hashable, dict[str, Threads]] = defaultdict(dict)
        for name, threads in wanted.items():
            audiences[self._transport.audience(name)][name] = threads
        for own in audiences.values():
            named = {f.collector: t for n, t in own.items() if (f := self.remotes[n].found)}
            order = Finish(named, ranks)
            self._transport.tell(wire.lines(order), own.keys())
        self.gather("variables and native stacks", lambda remote: remote.name not in wanted)

    def gather(
        self, stage: str, has_answered: Callable[[Remote], object], extra: float = 0
    ) -> None:
        """Wait until each host has answered or failed. `extra` is how long the work should take."""
        began, timeout = time.monotonic(), self._transport.timeout
        while True:
            self.listen(_REVIEW_SECONDS)
            now = time.monotonic()
            if self._uploader:
                self._uploader.advance()
                began = now if self._uploader.is_awaited else began
            awaited = [r for r in self.remotes.values() if not (r.is_done or has_answered(r))]
            if not self.remotes and now > began + timeout:
                raise HangscopeError(
                    f"no host was reached in {timeout:g} s", self._transport.access_remedy
                )
            for name in [*self._transport.unheard] * (now > began + timeout):
                self._transport.unheard.discard(name)
                self._remote(name).failure = failures.silence((), timeout, "")
            if self.remotes and not (awaited or self._transport.unheard):
                return
            is_too_long = now > began + timeout + extra + _LONGEST_STAGE
            for remote in awaited:
                # While hosts still come in, the delay may be this machine's.
                is_crowded = not remote.has_spoken and now < self._joined_at + timeout / 4
                if is_too_long or (now > remote.heard_at + timeout and not is_crowded):
                    said = [] if remote.has_spoken else list(remote.said)
                    remote.failure = failures.silence(said, timeout, self._transport.access_remedy)
            self._show(stage, awaited)

    def _show(self, stage: str, awaited: list[Remote]) -> None:
        total, failed = len(self.remotes), sum(bool(r.failure) for r in self.remotes.values())
        if any(remote.platform and not remote.found for remote in awaited):
            stage = "sending the collector"
        text = f"{stage}: {max(0, total - failed - len(awaited))} of {total} hosts"
        text += f", {failed} failed" if failed else ""
        if 0 < len(awaited) <= min(total / 2, 8):
            text += f"; waiting for {hostnames.fold((r.name for r in awaited), 24)}"
        self._progress(text if total else stage)

    def listen(self, seconds: float) -> None:
        """Handle the events that are already queued, and those that arrive within `seconds`."""
        events, deadline = self._transport.events, time.monotonic() + seconds
        for _ in range(events.qsize()):
            self._take(events.get())
        while (now := time.monotonic()) < deadline:
            with contextlib.suppress(Empty):
                self._take(events.get(timeout=min(deadline - now, _PULSE_SECONDS)))
            if now > self._told_at + _PULSE_SECONDS:
                self.order(Pulse())
        if now > self._told_at + _PULSE_SECONDS:
            self.order(Pulse())
        for name in self._transport.hosts:
            self._remote(name)

    def _remote(self, name: str) -> Remote:
        if name not in self.remotes:
            self.remotes[name] = Remote(name, time.monotonic())
        return self.remotes[name]

    def _take(self, event: Event) -> None:
        if isinstance(event, HangscopeError):
            if not any(remote.part for remote in self.remotes.values()):
                raise event
            for remote in self.remotes.values():
                if not remote.is_done:
                    remote.failure = Failure("refused", str(event), event.remedy or "")
            return
        remote = self._remote(event.host)
        if remote.is_done:
            return
        if isinstance(event, Gone):
            remote.failure = Failure("ended", event.fate, event.remedy)
        elif isinstance(event, Ended):
            remedy = self._transport.access_remedy
            remote.failure = failures.explain(remote.name, remote.said, event.code, remedy)
        elif wire.is_ours(event.text):
            self._hear(remote, event.text)
        elif text := event.text[:400].decode(errors="replace").strip():
            remote.said.append(text)

    def _hear(self, remote: Remote, line: bytes) -> None:
        remote.heard_at = time.monotonic()
        if not remote.has_spoken:
            remote.has_spoken, self._joined_at = True, remote.heard_at
            remote.said.clear()  # a banner
        try:
            if isinstance(answer := remote.reader.feed(line), UnreadPart):
                capture = self._decoder.capture(answer.capture)
                answer = Part(capture, *astuple(answer)[1:])
        except (wire.Garbled, *DAMAGE) as error:
            remote.failure = failures.other_version(f"its answer cannot be read ({error})")
            return
        if isinstance(answer, (Bare, Found)) and (
            remote.found or (remote.platform and isinstance(answer, Bare))
        ):
            remote.failure = failures.explain(remote.name, (), None, self._transport.access_remedy)
        elif isinstance(answer, Bare):
            remote.platform, remote.folder = answer.platform, answer.folder
            self._send_collector(remote)
        elif isinstance(answer, Received):
            remote.received = answer.size
        elif isinstance(answer, Found):
            remote.found, remote.found_at = answer, remote.heard_at
        elif isinstance(answer, Part):
            parts.named(answer.capture, remote.name)
            remote.part, remote.parts = answer, remote.parts + 1
        elif isinstance(answer, Failed):
            remote.failure = Failure("refused", answer.problem, answer.remedy)

    def _send_collector(self, remote: Remote) -> None:
        from hangscope.collectors.hosts.uploader import Uploader

        self._uploader = self._uploader or Uploader(
            self._transport, self.remotes, native=self._native
        )
        self._uploader.serve(remote)

    def found(self) -> dict[str, Found]:
        """Return what each host found. Raise HangscopeError if no host has answered."""
        if found := {name: r.found for name, r in self.remotes.items() if r.found}:
            return found
        raise self.error()

    def error(self) -> HangscopeError:
        failed = {name: r.failure for name, r in self.remotes.items() if r.failure}
        gaps = list(failures.gaps(failed).values())[:4]
        return HangscopeError(
            f"no host could be captured: {'; '.join(gap.problem for gap in gaps)}",
            "; ".join(dict.fromkeys(gap.remedy for gap in gaps)),
        )

    def capture(self) -> Capture:
        """Merge each host's latest part into one capture. A failed host keeps what it had sent."""
        failed, captures = {}, []
        for name, remote in self.remotes.items():
            failure = remote.failure
            if remote.part:
                captures.append(part := remote.part.capture)
                if failure:
                    part.hosts[0].failure = failure.kind
                    problem = f"only its first samples came ({failure.problem})"
                    failed[name] = Failure(failure.kind, problem, failure.remedy)
            elif failure:
                failed[name] = failure
                fate = failure.problem if failure.kind == "ended" else ""
                captures.append(Capture([Host(name, failure=failure.kind, fate=fate)]))
        whole, gaps = parts.merge(captures), failures.gaps(failed)
        whole.hosts = [
            replace(host, gaps=[*host.gaps, gaps[host.name]]) if host.name in gaps else host
            for host in whole.hosts
        ]
        return whole
