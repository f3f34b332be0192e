"""Turning what the agents say into the records of a capture."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Mapping

from hangscope.collectors.faulthandler_text import parse_stacks
from hangscope.collectors.spy_format import SpyFrame, SpyThread
from hangscope.model.capture import Group, Operation, Process
from hangscope.model.ranks import RankSet
from hangscope.plugins.torch import flight_recorder
from hangscope.plugins.torch.read import TorchWorld
from hangscope.system import procfs
from hangscope.watchdog.agent import agent
from hangscope.watchdog.channel import Channel, Peer, wait_for

_ANSWER_SECONDS = 1.0
_QUIET_SECONDS = 0.05  # faulthandler marks no end


class ChannelClient:
    """Gives a live capture the process groups, operations and stacks that the agents report."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel

    def world(self, pid: int) -> TorchWorld | None:
        peer = self._channel.peer(pid)
        if not (peer and (groups := _groups(peer))):
            return None
        return TorchWorld(peer.rank, len(groups[0].ranks), None, dict(enumerate(groups)))

    def operations(self, pid: int) -> dict[str, list[Operation]]:
        peer = self._channel.peer(pid)
        return flight_recorder.operations(peer.dumps) if peer else {}

    def stacks(self, pid: int, threads: Mapping[int, procfs.ThreadLook]) -> list[SpyThread] | None:
        peer = self._channel.peer(pid)
        if peer is None or pid not in threads or threads[pid].sample.state in "Tt":
            return None
        peer.stack_text, peer.thread_names = [], None
        is_asked = not peer.is_asked and self._channel.ask(peer, agent.ASK_STACKS)
        if not (is_asked and wait_for(lambda: peer.thread_names is not None, _ANSWER_SECONDS)):
            self._signal(peer, threads)
        stacks = parse_stacks(peer.stack_text)
        # Only the agent's thread knows the ids; a signal leaves just the oldest thread certain.
        names = peer.thread_names or dict.fromkeys(list(stacks)[-1:], (threads[pid].inner_tid, ""))
        return [
            SpyThread(
                ident,
                [SpyFrame(frame.function, frame.file, frame.line) for frame in reversed(frames)],
                thread_name=names[ident][1],
                os_thread_id=names[ident][0],
            )
            for ident, frames in stacks.items()
            if ident in names
        ] or None

    @staticmethod
    def _signal(peer: Peer, threads: Mapping[int, procfs.ThreadLook]) -> None:
        """Have faulthandler dump the process's stacks by a signal, and wait for the text.

        Do nothing if the handler is not in place, or if a thread runs, which can crash
        faulthandler.
        """
        is_running = any(look.sample.state == "R" for look in threads.values())
        if is_running or agent.STACK_SIGNAL not in procfs.signals(peer.pid, "SigCgt"):
            return
        with contextlib.suppress(OSError):
            os.kill(peer.pid, agent.STACK_SIGNAL)
            seen = 0 if wait_for(lambda: peer.stack_text, _ANSWER_SECONDS) else None
            while seen is not None and seen < len(peer.stack_text):
                seen = len(peer.stack_text)
                time.sleep(_QUIET_SECONDS)


def _groups(peer: Peer) -> list[Group]:
    try:
        return [
            Group(
                member.name,
                RankSet(member.ranks),
                member.backend,
                is_default=index == 0,
                is_queued="nccl" in member.backend,
                order=[] if member.ranks == sorted(member.ranks) else member.ranks,
            )
            for index, member in enumerate(peer.groups)
        ]
    except ValueError:
        return []


def departed_process(peer: Peer, host: str) -> Process:
    """Return a Process for a rank that is gone, built from the record that its agent left."""
    groups, recorded = _groups(peer), flight_recorder.operations(peer.dumps)
    # A rank that was killed left no last record, and an earlier one would mislead.
    for group in groups if peer.farewell else ():
        group.operations = recorded.get(group.name, [])
    return Process(
        host=host,
        pid=peer.pid,
        role="rank",
        rank=peer.rank,
        world_size=len(groups[0].ranks) if groups else None,
        state="ended",
        groups=groups,
    )
