"""A capture of any size, for the benchmarks."""

from __future__ import annotations

import random
from pathlib import Path

from msgspec.structs import replace

from hangscope.model import bundle
from hangscope.model.capture import Capture, Group, Operation, Process, Thread
from hangscope.model.ranks import RankSet

SAMPLE = Path(__file__).parent.parent / "tests" / "bundles" / "format-1"


def large_job(size: int, folder: Path = SAMPLE) -> Capture:
    """A real capture's ranks, with all their threads, copied: 8 to a host, and a group for each."""
    sample = bundle.load(folder)
    odd, usual, *_ = sorted((p for p in sample.processes if p.role == "rank"), key=lambda p: p.rank)
    capture, world = Capture(), RankSet.span(0, size)
    for first in range(0, size, 8):
        host = replace(sample.hosts[0], name=f"node{first // 8}", pids=[*range(100, 108)])
        capture.hosts.append(host)
        local = Group(str(1 + first // 8), RankSet.span(first, first + 8), "gloo", issued=[(0, 9)])
        for rank, pid in enumerate(host.pids, first):
            model = odd if rank == size * 4 // 7 else usual
            threads = [replace(t, tid=pid + 8 * i) for i, t in enumerate(model.threads)]
            groups = [*(replace(group, ranks=world) for group in model.groups), local]
            place = {"host": host.name, "pid": pid, "rank": rank, "world_size": size}
            capture.processes.append(replace(model, threads=threads, groups=groups, **place))
    return capture


def varied_job(size: int) -> Capture:
    """Such a job with all that differs in a real one: counters, times, addresses and variables.

    Each rank is also in a group with the ranks that have its place on the other hosts.
    """
    capture, chance = large_job(size, SAMPLE.with_name("format-3")), random.Random(0)
    across = [RankSet(range(seat, size, 8)) for seat in range(8)]
    for number, host in enumerate(capture.hosts):
        launcher = chance.randrange(1000, 4_000_000)
        host.pids = [launcher + 80 + seat for seat in range(8)]
        host.addresses = [f"10.{number >> 16}.{number >> 8 & 255}.{number & 255}"]
        for seat, pid in enumerate(host.pids):
            process = capture.processes[8 * number + seat]
            process.pid, process.parent = pid, launcher
            process.listening = [f"{host.addresses[0]}:{chance.randrange(32768, 61000)}"]
            process.groups = [*process.groups, Group(f"data{seat}", across[seat], "gloo")]
            _vary(process, chance)
    return capture


def _vary(process: Process, chance: random.Random) -> None:
    rank, times = process.rank, [round(n / 2 + chance.random() / 50, 3) for n in range(4)]
    numbers = {"RANK": rank, "ROLE_RANK": rank, "LOCAL_RANK": rank % 8, "GROUP_RANK": rank // 8}
    process.environment = process.environment | {name: str(n) for name, n in numbers.items()}
    process.age = round(process.age + chance.random() * 5, 2)
    process.pipes = {f"pipe:[{chance.randrange(10**7)}]": ends for ends in ("r", "rw")}
    process.groups = [
        replace(
            group,
            issued=[(at, count) for at in times for _, count in group.issued[-1:]],
            operations=[_delayed(operation, chance) for operation in group.operations],
        )
        for group in process.groups
    ]
    for index, thread in enumerate(process.threads):
        thread.tid = process.pid + index * 40 + (index and chance.randrange(30))
        _vary_thread(thread, times, chance)
    main = process.threads[0]
    first, *inner = main.stacks[0]
    main.stacks = [[replace(first, locals={"rank": str(rank)}), *inner], *main.stacks[1:]]


def _delayed(operation: Operation, chance: random.Random) -> Operation:
    issued, completed = (
        at and at + chance.randrange(3_000_000)
        for at in (operation.issued_at, operation.completed_at)
    )
    return replace(operation, issued_at=issued, completed_at=completed)


def _vary_thread(thread: Thread, times: list[float], chance: random.Random) -> None:
    counters = ("cpu_ns", "switches", "read_bytes", "written_bytes", "writes")
    more = {name: chance.randint(0, getattr(thread.samples[0], name)) for name in counters}
    thread.samples = [
        replace(sample, at=at, **{name: getattr(sample, name) + more[name] for name in counters})
        for sample, at in zip(thread.samples, times[-len(thread.samples) :], strict=True)
    ]
    if (call := thread.syscall) and call.name == "futex":
        wakes_in = call.wakes_in and round(call.wakes_in - chance.random(), 3)
        address = chance.randrange(1 << 43, 1 << 44) * 8
        thread.syscall = replace(call, argument=address, wakes_in=wakes_in)
