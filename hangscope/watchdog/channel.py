"""The supervisor's end of the connections to the agents."""

from __future__ import annotations

import contextlib
import os
import re
import selectors
import socket
import struct
import threading
import time
from collections.abc import Callable, Container
from dataclasses import dataclass, field

import msgspec

from hangscope.isolation import python_command
from hangscope.model.capture import Crash
from hangscope.plugins.torch.flight_recorder import Dump
from hangscope.system import procfs
from hangscope.system.helpers import Helpers
from hangscope.watchdog.agent import agent

_LARGEST_MESSAGE = 64 << 20
_MOST_THREAD_ERRORS = 8
_MOST_STACK_LINES = 12_000  # faulthandler stops at 100 threads of 100 frames


class Membership(msgspec.Struct):
    name: str
    ranks: list[int]
    backend: str


class Message(msgspec.Struct):
    kind: str
    command: str = ""  # as /proc has it, in hexadecimal
    name: str = ""  # of a thread, or at the start the variable with its rank
    rank: int | None = None
    total: int = 0
    step: int | None = None
    seconds: float = 0.0
    groups: list[Membership] = []
    dumps: list[Dump] = []
    error: Crash | None = None
    threads: dict[int, tuple[int | None, str]] = {}


@dataclass(eq=False)
class Peer:
    """What one process's agent has said."""

    pid: int
    command: list[str] = field(default_factory=list)
    notes: socket.socket | None = None
    service: socket.socket | None = None
    farewell: socket.socket | None = None  # the process waits at its exit until this is closed
    rank: int | None = None
    total: int = 0
    is_asked: bool = False
    groups: list[Membership] = field(default_factory=list)
    dumps: list[Dump] = field(default_factory=list)
    records: int = 0  # how many answers to `ask_for_records` have arrived
    stack_text: list[str] = field(default_factory=list)
    thread_names: dict[int, tuple[int | None, str]] | None = None
    allowance: float = 0.0
    timeout: float | None = None
    error: Crash | None = None
    thread_errors: dict[str, Crash] = field(default_factory=dict)  # the latest, by thread name
    has_left: bool = False
    given: str = ""  # the variable by which a launcher has numbered it, as in `RANK=3`
    is_early: bool = False  # it raised before it had joined the other ranks


class Channel:
    """Reads the agents' messages, on a thread of its own.

    On that thread it calls `on_start` for each process that starts, and `on_departure` for each
    rank that leaves.
    """

    def __init__(
        self,
        listener: socket.socket | None,
        on_start: Callable[[list[str]], None],
        on_departure: Callable[[Peer], None],
        helpers: Helpers,
    ) -> None:
        self._helpers = helpers
        self._peers: dict[int, Peer] = {}
        self._numbering: set[str] = set()  # the variables by which processes were given ranks
        self.heartbeat_at: float | None = None
        self.step: int | None = None
        self.collective_at: float | None = None
        self._on_start, self._on_departure = on_start, on_departure
        self._selector = selectors.DefaultSelector()
        if listener:
            listener.setblocking(False)
            self._selector.register(listener, selectors.EVENT_READ)
            threading.Thread(target=self._read_forever, args=(listener,), daemon=True).start()

    @property
    def peers(self) -> list[Peer]:
        return list(self._peers.values())

    @property
    def ranks(self) -> list[Peer]:
        return [peer for peer in self.peers if peer.rank is not None and not peer.has_left]

    def peer(self, pid: int) -> Peer | None:
        return self._peers.get(pid)

    def ask(self, peer: Peer, question: bytes) -> bool:
        with contextlib.suppress(OSError):
            return bool(peer.service and peer.service.send(question, socket.MSG_NOSIGNAL))
        return False

    def ask_for_progress(self) -> None:
        for peer in self.peers:
            # One question at a time, or they would pile up behind a held GIL.
            if peer.service and not peer.is_asked:
                peer.is_asked = True
                self.ask(peer, agent.ASK_PROGRESS)

    def ask_for_records(self, seconds: float, unread: Container[int]) -> None:
        """Ask the agents for their process groups, and wait up to `seconds` for the answers.

        The pids in `unread`, whose Flight Recorder was not read from memory, also dump that.
        """
        asked = {p: p.records for p in self.peers if not p.has_left and p.service}
        for peer in asked:
            self.ask(peer, agent.ASK_RECORD if peer.pid in unread else agent.ASK_GROUPS)
        wait_for(lambda: all(peer.records > had for peer, had in asked.items()), seconds)

    def release(self, peer: Peer) -> None:
        """Let a process that is waiting at its exit go on and exit."""
        with contextlib.suppress(OSError):
            if peer.farewell:
                peer.farewell.shutdown(socket.SHUT_WR)

    def _read_forever(self, listener: socket.socket) -> None:
        while True:
            for key, _ in self._selector.select():
                if key.fileobj is listener:
                    self._accept(listener)
                else:
                    self._read(*key.data)

    def _accept(self, listener: socket.socket) -> None:
        try:
            connection, _ = listener.accept()
        except OSError:
            time.sleep(0.1)  # out of descriptors
            return
        credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        pid, uid, _ = struct.unpack("=iII", credentials)
        if uid not in (0, os.geteuid()) or pid <= 0:
            connection.close()
            return
        connection.setblocking(False)
        # After an exec, the old connection's end may not have been read yet.
        if (old := self._peers.get(pid)) and old.notes and _is_closed(old.notes):
            del self._peers[pid]
        peer = self._peers.setdefault(pid, Peer(pid))
        peer.notes = peer.notes or connection  # an agent opens this one first
        self._selector.register(connection, selectors.EVENT_READ, (connection, peer, bytearray()))

    def _read(self, connection: socket.socket, peer: Peer, unread: bytearray) -> None:
        try:
            data = connection.recv(1 << 20)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data or len(unread) > _LARGEST_MESSAGE:
            self._close(connection, peer)
            return
        unread += data
        if b"\n" not in data:
            return
        *lines, rest = bytes(unread).split(b"\n")
        unread[:] = rest
        for line in lines:
            text, marker, encoded = line.partition(agent.MESSAGE)
            if marker:
                with contextlib.suppress(msgspec.DecodeError, ValueError):
                    self._take(msgspec.json.decode(encoded, type=Message), connection, peer)
            elif len(peer.stack_text) < _MOST_STACK_LINES:
                peer.stack_text.append(text.decode(errors="replace"))

    def _close(self, connection: socket.socket, peer: Peer) -> None:
        self._selector.unregister(connection)
        connection.close()
        if connection is peer.service:
            peer.service = None
        if connection is peer.notes:
            if self._peers.get(peer.pid) is peer:
                del self._peers[peer.pid]
            self._depart(peer)

    def _take(self, message: Message, connection: socket.socket, peer: Peer) -> None:
        if message.rank is not None:
            is_new, peer.rank = peer.rank is None, message.rank
            if is_new and message.kind == "progress":
                self.ask(peer, agent.ASK_GROUPS)  # in case it is killed later
        match message.kind:
            case "start":
                peer.command = procfs.words(bytes.fromhex(message.command).decode(errors="replace"))
                peer.given = message.name if re.fullmatch(r"\w+=[0-9]{1,6}", message.name) else ""
                self._numbering.add(peer.given.partition("=")[0])
                self._on_start(peer.command)
            case "service":
                peer.service = connection
            case "progress":
                if message.total > peer.total:
                    self.collective_at = time.monotonic()
                peer.total, peer.is_asked = message.total, False
            case "nothing":
                peer.is_asked = False
                peer.records += 1
            case "record":
                peer.groups = message.groups or peer.groups  # it may have destroyed them
                peer.dumps = [dump.trimmed() for dump in message.dumps]
                peer.records += 1
            case "stacks":
                peer.thread_names = message.threads
            case "thread" if message.error:
                earlier = list(peer.thread_errors.items())[1 - _MOST_THREAD_ERRORS :]
                peer.thread_errors = dict([*earlier, (message.name, message.error)])
            case "heartbeat":
                self.heartbeat_at, self.step = time.monotonic(), message.step
            case "allow":
                peer.allowance = message.seconds
                if self.heartbeat_at is not None:
                    self.heartbeat_at = time.monotonic()
            case "timeout":
                peer.timeout = message.seconds or None
            case "unwatch":
                peer.has_left = True
            case "deputy":
                self._start_proxy(connection, peer)
            case "goodbye":
                peer.farewell, peer.error = connection, message.error
                self._depart(peer)

    def _start_proxy(self, connection: socket.socket, asker: Peer) -> None:
        """Start a proxy sampler on the connection, for an `attach` that may not read the job."""
        connection.setblocking(True)
        with contextlib.suppress(OSError):
            command = python_command("hangscope.collectors.live.proxy_sampler", os.getpid())
            proxy = self._helpers.start(command, link=connection.fileno())
            threading.Thread(target=proxy.communicate, daemon=True).start()
        self._close(connection, asker)

    def _depart(self, peer: Peer) -> None:
        if peer.rank is None and peer.error and self._is_launched(peer):
            peer.rank, peer.is_early = int(peer.given.partition("=")[2]), True
        is_of_device = peer.error is not None and agent.is_of_device(peer.error.message)
        if (peer.rank is None and not is_of_device) or peer.has_left:
            self.release(peer)
        else:
            peer.has_left = True
            self._on_departure(peer)

    def _is_launched(self, peer: Peer) -> bool:
        """Whether a process is the one that a launcher has started as a rank.

        A rank's helpers inherit its number, and a launcher may itself have one from Slurm.
        """
        innermost = next((name for name in agent.RANK_VARIABLES if name in self._numbering), None)
        first = next((other for other in self.peers if other.given == peer.given), peer)
        return peer.given.partition("=")[0] == innermost and first is peer


def _is_closed(connection: socket.socket) -> bool:
    try:
        return connection.recv(1, socket.MSG_PEEK) == b""
    except OSError as error:
        return not isinstance(error, BlockingIOError)


def wait_for(condition: Callable[[], object], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() >= deadline:
            return False
        time.sleep(0.01)
    return True
