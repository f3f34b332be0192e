"""A thread that waits for another thread of its process: by a join, future, queue or event."""

from __future__ import annotations

from hangscope import frames as known
from hangscope.analyzers import idle
from hangscope.analyzers.actor import Actor
from hangscope.analyzers.calls import held_call
from hangscope.analyzers.graph import Kind, Wait
from hangscope.analyzers.waits.gil import keeps_gil
from hangscope.analyzers.waits.locks import wanted_lock
from hangscope.patterns import FramePattern

_THREAD_START = FramePattern("threading.py", "_bootstrap")
_REASONS = {
    "queue item": "an item from a queue",
    "queue space": "room in a queue",
    "queue tasks": "a queue's tasks",
    "event": "an event",
}


def join_wait(actor: Actor) -> Wait | None:
    joining = known.THREAD_JOIN.find(actor.stack.library)
    joined = [o for o in actor.siblings if joining and o.thread.tid == joining.integer("tid")]
    return Wait(joined, "the end of a thread", actor.wakes_in is None) if joined else None


def future_wait(actor: Actor) -> Wait | None:
    if not actor.is_in(known.FUTURE_WAIT):
        return None
    threads, handoff = actor.job.actors(actor.process), actor.thread.handoff
    running = [
        other for other in threads if handoff and f"runs {handoff.key}" in other.thread.serves
    ]
    if running:
        return Wait(running, "a future's result", actor.wakes_in is None)
    # A task that has not begun waits for any thread of its pool to come free.
    pool = [other for other in threads if known.EXECUTOR_THREAD.find(other.frames)]
    busy = [other for other in pool if known.EXECUTOR_TASK.find(other.frames)]
    # The stack of a thread that ran while it was read may be cut short, and hide what it is.
    cut_short = [
        o
        for o in actor.siblings
        if o.motion.is_work and not _THREAD_START.find(o.frames) and not o.is_main
    ]
    busy += [other for other in cut_short if busy and other.frames]
    is_certain = len(busy) == len(pool) and actor.wakes_in is None
    return (
        Wait(busy, "a task that has no free thread", is_certain, kind=Kind.TASK) if busy else None
    )


def handoff_wait(actor: Actor) -> Wait | None:
    """A queue or event does not say who will serve it; a thread whose code names it may."""
    if (handoff := actor.thread.handoff) is None or handoff.kind not in _REASONS:
        return None
    servers = [
        other
        for other in actor.siblings
        if handoff.key in other.thread.serves and other.thread.handoff != handoff
    ]
    # A loop that only checks whether it should stop names the event, and never sets it.
    if handoff.kind == "event":
        servers = [other for other in servers if not idle.is_sleeping(other)]
    if not servers or idle.is_serving(actor):
        return None
    working = [other for other in actor.siblings if other.motion.is_work and other not in servers]
    return Wait([*servers, *working], _REASONS[handoff.kind], is_certain=False)


def unnamed_wait(actor: Actor) -> Wait | None:
    """Where nothing says who will end a wait, whoever is at work may, or is visibly held up."""
    loop = actor.innermost_loop[1] if actor.innermost_loop else None
    if actor.thread.descriptors or not (
        actor.syscall in ("futex", "pause") or actor.is_in_while_loop
    ):
        return None
    others = actor.relatives
    can_end = not (loop and loop.endless and actor.syscall == "sleep")
    awaited = [other for other in others if can_end and other.motion.is_work]
    if actor.is_main and not awaited:
        awaited = [other for other in others if _is_held_up(other, can_end)]
    return Wait(awaited, "work in the background", is_certain=False) if awaited else None


def _is_held_up(other: Actor, is_needed: bool) -> bool:
    if other.user_frames and (keeps_gil(other) or other.is_in(known.FUTURE_WAIT)):
        return True
    if (lock := wanted_lock(other)) and other.user_frames and not lock.is_shared:
        return True
    # A thread that listens with recv may do so for good; one in a collective is needed.
    return is_needed and (call := held_call(other)) is not None and not call.is_point_to_point
