"""The helper program that samples a job for an `attach` which may not read it.

Where Yama limits ptrace, a watched job admits only its supervisor and what that starts. So the
supervisor starts this, on the connection through which it was asked.
"""

from __future__ import annotations

import sys

from msgspec import Struct

from hangscope.collectors.live import identity
from hangscope.collectors.live.session import LiveCapture
from hangscope.collectors.live.table import Table
from hangscope.model import codec
from hangscope.model.ranks import RankSet
from hangscope.system.helpers import Helpers, end_with_parent

READY = b"deputy 2\n"  # has the protocol's version, since the two hangscopes may differ


class Begin(Struct):
    pids: list[int]
    keep_locals: bool


class Step(Struct):
    """An order to take a sample, or to look closer. The answer is the capture so far."""

    native: dict[int, list[int]] | None = None  # the threads to unwind; None asks for a sample
    variables: RankSet = RankSet()  # the ranks of which to read them first


def main(supervisor: str) -> None:
    end_with_parent(int(supervisor))
    orders, answers = sys.stdin.buffer, sys.stdout.buffer
    answers.write(READY)
    answers.flush()
    begin, table = codec.decode(orders.readline(), Begin), Table()
    members = table.members(table.tree(int(supervisor)).intersection(begin.pids))
    identity.assign_roles(members)
    with Helpers() as helpers:
        live = LiveCapture(members, helpers, begin.pids[0], keep_locals=begin.keep_locals)
        live.follow_pace()
        for line in orders:
            if (step := codec.decode(line, Step)).native is None:
                live.sample()
            else:
                live.read_variables(step.variables)
                live.read_native_stacks(step.native)
            answers.write(codec.encode(live.snapshot()) + b"\n")
            answers.flush()
