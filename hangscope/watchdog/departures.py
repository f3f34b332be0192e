"""Ranks that leave: which one may have crashed, and whether that turns out to be so."""

from __future__ import annotations

import time

from hangscope.model.capture import Capture, Crash
from hangscope.model.ranks import RankSet
from hangscope.watchdog.channel import Peer

# A launcher ends the other ranks within moments of a failure.
_AFTERMATH_SECONDS = 5.0
# Launchers and schedulers kill a job 30 s after they have asked it to end.
_ENDING_SECONDS = 60.0


class Departures:
    """Tracks the ranks that have left, and which of them may have crashed.

    Only a rank's parent sees its exit code. So a rank that leaves without an exception is captured
    on suspicion, and reported if the job then fails.
    """

    def __init__(self) -> None:
        self.by_rank: dict[int | None, Peer] = {}
        self.capture: Capture | None = None  # taken as the suspect left
        self._suspect: Peer | None = None
        self._suspected_at = 0.0
        self.asked_at: float | None = None  # when a signal last asked the job to end

    @property
    def are_expected(self) -> bool:
        return self.asked_at is not None and time.monotonic() < self.asked_at + _ENDING_SECONDS

    @property
    def ranks(self) -> RankSet:
        return RankSet(rank for rank in list(self.by_rank) if rank is not None)

    def is_suspect(self, peer: Peer, *, others_remain: bool) -> bool:
        """Note that a rank is leaving, and return whether the job should be captured for it."""
        is_orderly = peer.farewell is not None and peer.error is None
        if self.are_expected or (is_orderly and self.asked_at is not None):  # a save can be long
            return False
        is_late = time.monotonic() - self._suspected_at > _AFTERMATH_SECONDS
        if self._suspect and self._suspect.farewell and (is_orderly or is_late):
            self.capture = self._suspect = None  # the others outlived it, so it did no harm
            if is_orderly:
                return False
        if self._suspect is None and (others_remain or peer.error):
            self._suspect, self._suspected_at = peer, time.monotonic()
            return True
        return peer.error is not None

    def crashes(self, peers: list[Peer]) -> dict[int, Crash]:
        """Return the crashes by pid.

        Each rank that raised has one, and so has the suspect if nothing else explains its leaving.
        """
        raised = {peer.pid: peer.error for peer in (*self.by_rank.values(), *peers) if peer.error}
        if self._suspect and (self._suspect.farewell is None or not raised):
            raised.setdefault(self._suspect.pid, Crash())
        return raised

    def take_capture(self) -> Capture | None:
        capture, self.capture = self.capture, None
        return capture

    def forget(self) -> None:
        self.by_rank.clear()
        self.capture = self._suspect = None
