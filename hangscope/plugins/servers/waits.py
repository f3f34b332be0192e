"""An engine and its workers, which wait for each other through queues in shared memory."""

from __future__ import annotations

from collections import defaultdict

from hangscope.analyzers import idling, wording
from hangscope.analyzers.graph import DeadEnd, WaitGraph
from hangscope.analyzers.job import Job
from hangscope.analyzers.label import Label
from hangscope.analyzers.liveness import Basis, Kind
from hangscope.analyzers.motion import span
from hangscope.analyzers.node import Node, Wait
from hangscope.analyzers.thread import ThreadNode
from hangscope.plugins.servers.facts import ENGINE, RINGS


def _ends(job: Job) -> dict[tuple[str, str, int | None], list[ThreadNode]]:
    ends = defaultdict(list)
    for thread in job.threads_with("facts"):
        for ring in thread.record.fact(RINGS, []):
            ends[thread.process.host, ring.name, ring.reader].append(thread)
    return ends


def ring_wait(thread: ThreadNode) -> Wait | None:
    ring = next((ring for ring in thread.record.fact(RINGS, []) if ring.is_awaited), None)
    if ring is None or idling.is_serving(thread):
        return None
    ends = thread.job.remembered("rings", lambda: _ends(thread.job))
    sides = ring.lagging if ring.reader is None else [None]
    others = [
        other
        for side in sides
        for other in ends.get((thread.process.host, ring.name, side), [])[:1]
    ]
    reason = (
        "readers of its queue that lag" if ring.reader is None else "a message in shared memory"
    )
    return Wait(others, reason, kind=Kind.ANSWER) if others else None


def turns_idly(thread: ThreadNode) -> bool:
    """Return whether the thread's scheduler has looped throughout without running a request.

    An idle SGLang even issues collectives as it does so.
    """
    engine = thread.record.fact(ENGINE)
    if engine is None or engine.idle_since is None or span(thread.samples) <= 0:
        return False
    is_turning = (
        thread.has_moved or thread.issued_collectives or thread.syscall in ("sleep", "poll")
    )
    return engine.idle_since <= thread.samples[0].at and is_turning and thread.has_run


def _is_starving(thread: ThreadNode) -> bool:
    return turns_idly(thread) and bool((engine := thread.record.fact(ENGINE)) and engine.waiting)


def rests(thread: ThreadNode) -> bool:
    """Return whether the thread's scheduler loops idly with no request waiting."""
    return turns_idly(thread) and not _is_starving(thread)


def engines(job: Job) -> list[ThreadNode]:
    """Return the main threads of the engines, so that the wait graph starts at them too.

    An engine is no rank, and may have no front end with an open request.
    """
    return [
        job.main(p) for p in job.capture.processes if any(t.fact(ENGINE) for t in p.threads[:1])
    ]


def starving_waits(job: Job) -> dict[Node, Wait]:
    found = filter(_is_starving, engines(job))
    return {thread: Wait([], "scheduling nothing", kind=Kind.PLACEMENT) for thread in found}


def starving(thread: ThreadNode, graph: WaitGraph) -> DeadEnd | None:
    """Return a dead end for a scheduler that loops, but never runs the requests in its queue."""
    return DeadEnd(Basis.GUESSED) if _is_starving(thread) else None


def explain_starving(thread: ThreadNode, graph: WaitGraph) -> Label | None:
    if not (_is_starving(thread) and (engine := thread.record.fact(ENGINE))):
        return None
    count, period = engine.waiting, wording.duration(span(thread.samples))
    return Label(
        "no-progress",
        lambda culprits, _: (
            f"{culprits} {culprits.verb('turns', 'turn')}, and no request is ever scheduled"
        ),
        evidence=[f"requests in its queue: {count}; none ran in {period}"],
        help=[
            "the first may need more KV cache than there is, or wait for a transfer or a grammar; "
            "lower the longest length allowed, or give the cache more memory"
        ],
    )
