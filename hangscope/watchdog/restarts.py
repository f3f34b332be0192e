"""Ending one attempt of a job, so that its launcher starts the next."""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Mapping, Sequence

from hangscope.collectors.live import identity
from hangscope.collectors.live.member import Member
from hangscope.system import procfs
from hangscope.watchdog import tree
from hangscope.watchdog.channel import Channel, wait_for


class Restart:
    """Ends the processes that were seen to hang, and watches for the launcher's next attempt.

    It signals no others, since the next attempt's processes may appear at any moment.
    """

    def __init__(self, members: Sequence[Member], stalled_at: float, channel: Channel) -> None:
        self.stalled_at = stalled_at
        self._thread: threading.Thread | None = None
        self.has_next_attempt = False
        self.is_awaited = True  # until the watch of that attempt has begun
        self._youngest = max((member.stat.start_ticks for member in members), default=0)
        by_pid = {member.pid: member for member in members}
        ranks = sorted((m for m in members if m.role == "rank"), key=lambda m: m.rank or 0)
        self._heads = ranks or [m for m in members if m.role == "main" and m.is_python]
        self._started = {
            member.pid: member.stat.start_ticks
            for member in members
            if any(m in self._heads for m in (member, *identity.ancestors_of(member, by_pid)))
        }
        programs = [_program_of(head, by_pid) for head in self._heads]
        # An agent tells the command as it was before the program gave itself a title.
        told = (peer.command for m in programs if (peer := channel.peer(m.pid)))
        self._commands = [command for command in (*told, *(m.command for m in programs)) if command]

    @property
    def has_launcher(self) -> bool:
        """Whether a launcher started the ranks, and not the supervisor itself."""
        return bool(self._heads) and all(head.stat.parent != os.getpid() for head in self._heads)

    def __contains__(self, pid: int) -> bool:
        return pid in self._started

    def look_for_next_attempt(self, members: Sequence[Member]) -> None:
        by_pid = {member.pid: member for member in members}
        for member in members:
            if member.is_python and member.stat.start_ticks > self._youngest:
                self.note_start(_program_of(member, by_pid).command)

    def note_start(self, command: Sequence[str]) -> None:
        """Note a new process's command, which may show that the next attempt has begun.

        That attempt repeats a command, perhaps with more words, such as `--resume`. Any other
        command is a later stage of the launcher's script, or the next run of a sweep.
        """
        self.has_next_attempt |= any(_repeats(command, ended) for ended in self._commands)

    def alive(self) -> list[int]:
        stats = filter(None, map(procfs.stat, self._started))
        return [s.pid for s in stats if s.start_ticks == self._started[s.pid] and not s.is_zombie]

    def carry_out(self, grace: float) -> None:
        """Ask the hung processes to end, and kill those that remain after `grace` seconds.

        One is killed outright, or all might catch SIGTERM and exit with 0, as a success.
        """
        alive = self.alive()
        tree.send([head.pid for head in self._heads[-1:] if head.pid in alive], signal.SIGKILL)
        tree.ask_to_end(alive)

        def see_it_through() -> None:
            if not wait_for(lambda: not self.alive(), grace):
                tree.force_to_end(self.alive)

        self._thread = threading.Thread(target=see_it_through, daemon=True)
        self._thread.start()

    def finish(self) -> None:
        """Wait until the hung processes are ended. A launcher that gives up may leave some."""
        if self._thread:
            self._thread.join()


def _program_of(member: Member, by_pid: Mapping[int, Member]) -> Member:
    """Return the process, or its nearest ancestor, that is no child of multiprocessing.

    Those children all have the same command, whatever they run.
    """
    lineage = (member, *identity.ancestors_of(member, by_pid))
    return next((m for m in lineage if not m.is_multiprocessing_child), member)


def _repeats(command: Sequence[str], earlier: Sequence[str]) -> bool:
    words = iter(command)
    return all(word in words for word in earlier)
