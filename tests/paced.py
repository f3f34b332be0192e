"""Captures of jobs that advance, from a model of their timing."""

import random
from math import nan

from built import SCRIPT, at, capture, rank

from hangscope.model.capture import Site
from hangscope.model.timing import ROW, History, Line, OperationKind, Profile, Spot

WORK, EXTRA, WAIT = (Line(SCRIPT, line, "main") for line in (1, 2, 3))
SOURCE = "compute()\ndecode()\ndist.all_reduce(x)\n"


def paced(size, extra, *, steps=40, clock=lambda _: 0, backend="gloo", noise=0.0, seed=0, **how):
    """Each step is 0.5 s of work, `extra(rank, step)` more, and an all_reduce.

    `clock(host)` is how far that is ahead. With `sees_ends`, completions are on record.
    """
    chance, now, rows, lost = random.Random(seed), 0.0, [[] for _ in range(size)], [0.0] * size
    for step in range(steps):
        own = [extra(r, step) + abs(chance.gauss(0, noise)) for r in range(size)]
        end = now + 0.5 + max(own)
        for r in range(size):
            rows[r].append((now + 0.5 + own[r], end if how.get("sees_ends") else nan))
            lost[r] += own[r]
        now = end + 0.001
    processes = [rank(r, size, at(1), moving=True, busy=True, backend=backend) for r in range(size)]
    kinds = [OperationKind("0", "all_reduce", line=WAIT)]
    spots = [Spot(WORK, "work"), Spot(EXTRA, "work"), Spot(WAIT, "collective")]
    for process, own in zip(processes, rows, strict=True):
        last = own[-1][0]
        packed = (ROW.pack(0, n, a - last, b - last, nan) for n, (a, b) in enumerate(own, 1))
        ended = 1.8e9 + last + clock(process.rank // 8)
        process.history = History(kinds, b"".join(packed), ended, 0.1, 0.05)
        work, more = round(50 * steps / now), round(100 * lost[process.rank] / now)
        process.profile = Profile(spots, (b"\0" * work + b"\1" * more).ljust(100, b"\2"), 1.5)
    whole = capture(processes, SOURCE)
    for host in whole.hosts:
        host.sites[SCRIPT] |= {n: Site(text) for n, text in enumerate(SOURCE.splitlines(), 1)}
    return whole
