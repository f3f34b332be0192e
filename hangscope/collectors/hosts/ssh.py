"""Hosts by name, through ClusterShell: over ssh, and through gateways where a topology is set."""

from __future__ import annotations

import configparser
import logging
import math
import shlex
import threading
import time
from collections.abc import Collection, Hashable, Iterable, Sequence
from queue import SimpleQueue
from typing import Any

from ClusterShell.Defaults import config_paths
from ClusterShell.Event import EventHandler
from ClusterShell.NodeSet import NodeSet
from ClusterShell.Propagation import PropagationTreeRouter, RouteResolvingError
from ClusterShell.Task import task_self

from hangscope.collectors.hosts import wire
from hangscope.collectors.hosts.host_lists import expand
from hangscope.collectors.hosts.transport import (
    PARTING_SECONDS,
    Ended,
    Line,
    Transport,
    require,
)
from hangscope.errors import HangscopeError

_TICK_SECONDS = 0.02


class _Router(PropagationTreeRouter):  # type: ignore[misc]
    def next_hop(self, dst: Any) -> Any:
        """Return the next gateway, or the host itself if its gateways are down.

        ClusterShell would give up on all hosts instead.
        """
        try:
            return super().next_hop(dst)
        except RouteResolvingError:
            return dst


class Ssh(Transport, EventHandler):  # type: ignore[misc]
    access_remedy = "check that `ssh HOST true` works without a prompt"

    def __init__(
        self, expressions: Iterable[str], options: Sequence[str] = (), timeout: float | None = None
    ) -> None:
        super().__init__(options, timeout)
        self.hosts = expand(expressions)
        self._wanted = set(self.hosts)
        self._settings = _clush_settings()
        if not self._settings.get("ssh_path"):
            require("ssh", "install OpenSSH's client")
        self._input: SimpleQueue[tuple[bytes, Collection[str] | None]] = SimpleQueue()
        self._thread: threading.Thread | None = None
        self._running: set[str] = set()
        self._abort_at = math.inf
        self._workers: dict[Hashable, Any] = {}  # by audience
        self._has_tree = False

    def start(self, command: Sequence[str]) -> None:
        logging.getLogger("ClusterShell").addHandler(logging.NullHandler())
        self._thread = threading.Thread(target=self._run, args=(command,), daemon=True)
        self._thread.start()

    def _run(self, command: Sequence[str]) -> None:
        try:
            task = task_self()
            task.set_default("stdout_msgtree", False)
            task.set_default("stderr_msgtree", False)
            task.set_info("fanout", len(self.hosts))  # all are sampled at once
            task.set_info("connect_timeout", max(1, self.timeout / 2))
            task.set_info("grooming_delay", 0.05)
            for name in ("ssh_path", "ssh_user"):
                task.set_info(name, self._settings.get(name))
            own = shlex.join([*self.options, "-T"])
            task.set_info("ssh_options", f"{own} {self._settings.get('ssh_options', '')}")
            if task._default_tree_is_enabled():
                task.router = _Router(str(task.topology.root.nodeset), task.topology)
                self._has_tree = True
            line = shlex.join(command)
            for hosts in [self.hosts] if self._has_tree else ([host] for host in self.hosts):
                worker = task.shell(line, nodes=NodeSet.fromlist(hosts), handler=self, stderr=True)
                self._workers[self.audience(hosts[0])] = worker
            task.timer(0, self, interval=_TICK_SECONDS, autoclose=True)
            task.run()
        except Exception as error:
            remedy = "check its clush.conf and topology.conf with `clush -w HOSTS true`"
            self.events.put(HangscopeError(f"ClusterShell failed: {error}", remedy))

    def ev_timer(self, _: Any) -> None:
        """Send queued input, and abort after closing. Only ClusterShell's own thread may do so."""
        while not self._input.empty():
            lines, hosts = self._input.get()
            told = self._workers if hosts is None else map(self.audience, hosts)
            for audience in self._workers.keys() & told:
                if lines:
                    self._workers[audience].write(lines)
                else:
                    self._workers[audience].set_write_eof()
            if not lines:
                self._abort_at = time.monotonic() + PARTING_SECONDS
        if self._abort_at < (math.inf if not self._running else time.monotonic()):
            task_self().abort()

    def ev_read(self, _: Any, node: str, _stream: str, text: bytes) -> None:
        if str(node) not in self._wanted:
            return  # a gateway's own banner or complaint
        if wire.is_ours(text):
            self._running.add(str(node))
        self.events.put(Line(str(node), text))

    def ev_hup(self, _: Any, node: str, code: int) -> None:
        self._running.discard(str(node))
        if not self._has_tree:
            self._workers.pop(str(node), None)
        self.events.put(Ended(str(node), code))

    def audience(self, host: str) -> Hashable:
        """Put all hosts in one audience if there is a tree, which sends each gateway one copy."""
        return None if self._has_tree else host

    def tell(self, lines: bytes, hosts: Collection[str] | None = None) -> None:
        self._input.put((lines, None if hosts is None else list(hosts)))

    def close(self) -> None:
        self.tell(b"")
        if self._thread:
            self._thread.join(PARTING_SECONDS + 2)


def _clush_settings() -> dict[str, str]:
    """Return the site's and the user's `clush.conf` settings, which say how to call ssh."""
    parser = configparser.ConfigParser(interpolation=None)
    try:
        parser.read(config_paths("clush.conf"))
    except (configparser.Error, UnicodeError) as error:
        raise HangscopeError(f"clush.conf cannot be read: {error}") from None
    return dict(parser["Main"]) if parser.has_section("Main") else {}
