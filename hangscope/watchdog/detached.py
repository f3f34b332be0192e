"""The supervisor that `hangscope.watch` starts: beside the job, and not its parent."""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
import signal
import socket
import threading
from collections.abc import Mapping

import msgspec

from hangscope.collectors.live import discovery
from hangscope.collectors.live.member import Member
from hangscope.errors import HangscopeError
from hangscope.system import procfs
from hangscope.system.helpers import Helpers
from hangscope.watchdog import streams, tree
from hangscope.watchdog.channel import wait_for
from hangscope.watchdog.incidents import say
from hangscope.watchdog.monitor import Monitor
from hangscope.watchdog.settings import Settings
from hangscope.watchdog.supervisor import CAPTURE_SIGNAL

_CHECK_SECONDS = 0.5


class _Detached:
    def __init__(self, settings: Settings, listener: socket.socket, helpers: Helpers) -> None:
        self._settings = settings
        self._ending = threading.Lock()
        self.monitor = Monitor(settings, listener, helpers, self._members, self._end_job)

    def watchers(self) -> list[int]:
        return [peer.pid for peer in self.monitor.channel.peers if peer.timeout]

    def _members(self, known: Mapping[int, Member]) -> list[Member]:
        ranks = [peer.pid for peer in self.monitor.channel.ranks]
        with contextlib.suppress(HangscopeError):  # a rank ended just now
            if ranks:
                return discovery.find_job(ranks, known)
        return discovery.find_trees(self.watchers(), known)

    def _end_job(self) -> None:
        with self._ending:
            members = self._members({})
            watchers = self.watchers()
            # A launcher ends by itself once its ranks have.
            started = {
                m.pid: m.stat.start_ticks
                for m in members
                if m.role != "launcher" or m.pid in watchers
            }

            def alive() -> list[int]:
                stats = filter(None, map(procfs.stat, started))
                return [s.pid for s in stats if s.start_ticks == started[s.pid] and not s.is_zombie]

            if alive():
                say("ending the job, since it hangs")
            tree.ask_to_end(alive())
            if not wait_for(lambda: not alive(), self._settings.grace):
                tree.force_to_end(alive)

    def finish(self) -> None:
        with self._ending:
            self.monitor.finish(None)


def main(encoded_settings: str, descriptor: str) -> None:
    # A scheduler signals every process of a job. Whatever the job survives, its watchdog must.
    handled = signal.valid_signals()
    signal.pthread_sigmask(signal.SIG_BLOCK, handled)
    settings = msgspec.json.decode(encoded_settings, type=Settings)
    listener = socket.socket(fileno=int(descriptor))
    folder = os.path.dirname(listener.getsockname())
    with streams.unblockable_stderr(), Helpers() as helpers:
        supervisor = _Detached(settings, listener, helpers)
        while True:
            event = signal.sigtimedwait(handled, _CHECK_SECONDS)
            if event and event.si_signo == CAPTURE_SIGNAL:
                supervisor.monitor.capture_on_request()
            elif event and event.si_signo == signal.SIGTERM:
                supervisor.monitor.capture_before_end()
            elif not supervisor.watchers() and _retire(folder, supervisor):
                break
        supervisor.finish()


def _retire(folder: str, supervisor: _Detached) -> bool:
    """Remove the supervisor's folder unless a new watcher has come, and return whether to exit.

    This takes the lock that `watch` holds while it joins, so nobody joins a supervisor that exits.
    """
    try:
        lock = os.open(folder, os.O_RDONLY)
    except OSError:
        return True
    try:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if wait_for(supervisor.watchers, 0.05):
            return False
        shutil.rmtree(folder, ignore_errors=True)
        return True
    finally:
        os.close(lock)
