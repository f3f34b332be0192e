"""A library's callback that calls the library, and waits for what its own thread should do."""

from __future__ import annotations

from hangscope import frames as known
from hangscope.analyzers import libraries
from hangscope.analyzers.graph import DeadEnd, WaitGraph
from hangscope.analyzers.label import Label
from hangscope.analyzers.liveness import Basis
from hangscope.analyzers.motion import Motion
from hangscope.analyzers.thread import ThreadNode
from hangscope.plugins.threads.facts import LIMITER, WORKERS


def waits_in_library(thread: ThreadNode) -> bool:
    """Return whether it stands in a library's wait for another thread of its process."""
    record = thread.record
    is_still = thread.motion in (Motion.BLOCKED, Motion.POLLING) and not thread.has_moved
    is_within = record.handoff is not None or record.polls_for_ever
    return is_still and is_within and libraries.library_of(thread) is not None


def own_thread(thread: ThreadNode, graph: WaitGraph) -> DeadEnd | None:
    """Return a dead end for a callback's wait, if the library has no other thread to end it."""
    if thread.record.task or not (waits_in_library(thread) and libraries.is_reentered(thread)):
        return None
    workers = thread.record.fact(WORKERS, [])
    if thread.record.fact(LIMITER) or any(not worker.is_self for worker in workers):
        return None
    if thread.wakes_in is not None and not thread.record.polls_for_ever:
        return None
    if workers:
        return DeadEnd(Basis.INFERRED)
    others = (other for other in libraries.colleagues(thread) if other.frames)
    is_alone = all(known.has_own_code(o.frames) and waits_in_library(o) for o in others)
    return DeadEnd(Basis.GUESSED) if is_alone else None


def explain_callback(thread: ThreadNode, graph: WaitGraph) -> Label | None:
    if not own_thread(thread, graph):
        return None
    library, function = libraries.library_of(thread) or "", libraries.function_of(thread)
    name = library.partition(" ")[0]
    evidence = [
        f"{name} has called this code, and does nothing more on this thread until it returns"
    ]
    evidence += (
        f"`{worker.reference}` refers to this very thread"
        for worker in thread.record.fact(WORKERS, [])[:1]
    )
    return Label(
        "lock-deadlock",
        lambda who, _: f"{who.waits} for {name}, in a callback that keeps it from going on",
        evidence=evidence,
        help=[f"do not wait in `{function}` inside the callback; hand that to another thread"],
    )
