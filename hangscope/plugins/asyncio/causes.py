"""A loop that a blocking call holds up, and waits that no living task is left to end."""

from __future__ import annotations

from hangscope import frames as known
from hangscope.analyzers import context, idling, releasers, wording
from hangscope.analyzers.activity import activity_of
from hangscope.analyzers.cause import Cause
from hangscope.analyzers.graph import Cycle, WaitGraph
from hangscope.analyzers.liveness import Kind, State
from hangscope.analyzers.motion import Motion
from hangscope.analyzers.outlook import solve
from hangscope.analyzers.thread import ThreadNode
from hangscope.plugins.ray.facts import RAY_PROCESS

_MOVE_IT = "await it instead, or move it off the loop with `await asyncio.to_thread(…)`"


def _held_up(thread: ThreadNode) -> list[str]:
    count = sum(
        1 + task.record.task.omitted
        for task in thread.tasks
        if task.record.task and task.is_alive and task.frames
    )
    others = f"{count} other {'task' if count == 1 else 'tasks'} cannot run"
    return [others] if count else ["no other request or call can begin"]


def explain_blocked_loop(thread: ThreadNode, graph: WaitGraph) -> Cause | None:
    """A lone task may block all it likes, and so may a notebook's cell."""
    is_cell = bool(thread.record.title) and thread.process.fact(RAY_PROCESS) is None
    if not idling.holds_up_its_loop(thread) or is_cell or thread.record.lock:
        return None
    has_victims = thread.process.listening or any(
        t.user_frames and not t.record.awaits for t in thread.tasks
    )
    if not has_victims or context.waiting_meeting(thread, graph)[0] or thread.ends_soon:
        return None
    is_working = thread.motion.is_work and not thread.is_in_idle_loop
    if is_working and not thread.process.listening:
        return None
    is_sure = thread.is_in_idle_loop or (
        thread.own_state(None) is State.STUCK and not thread.record.descriptors
    )
    is_nap = thread.own_state(None) is State.IDLE and not (thread.loop and thread.loop.endless)
    doing = activity_of(thread)
    return Cause(
        "event-loop-blocked",
        "likely" if is_sure else "possible",
        [thread],
        lambda culprits, _: f"{culprits.is_} {doing}, on the thread of its event loop",
        evidence=_held_up(thread),
        help=[_MOVE_IT],
        status="slow" if is_working or is_nap else "hang",
    )


def explain_loop_cycle(cycle: Cycle, graph: WaitGraph) -> Cause | None:
    """The blocking call waits for something that needs the loop."""
    if cycle.meetings or not (cycle.waiting_for(Kind.LOOP) or cycle.waiting_for(Kind.ANSWER)):
        return None
    blockers = [thread for thread in cycle.threads if idling.holds_up_its_loop(thread)]
    if not blockers or any(thread.ends_soon for thread in blockers):
        return None
    reason = graph.waits[blockers[0]].reason
    return Cause(
        "event-loop-blocked",
        "confirmed" if cycle.is_certain else "likely",
        blockers,
        lambda who, _: f"{who.is_} blocking the event loop, and waiting for what needs that loop",
        evidence=[f"its wait: {reason}", *_held_up(blockers[0])],
        help=[
            "across an `await`, hold an asyncio.Lock, never a threading one"
            if blockers[0].record.lock
            else _MOVE_IT
        ],
        is_deadlock=cycle.is_closed,
    )


def explain_dead_task(task: ThreadNode, graph: WaitGraph) -> Cause | None:
    if (died := task.record.task) is None or not died.exception:
        return None
    waiters = [
        w for w in graph.waiters.get(task, ()) if isinstance(w, ThreadNode) and not w.ends_soon
    ]
    liveness = solve(graph, waiters)
    states = {liveness.state(waiter) for waiter in waiters}
    if not states - {State.ADVANCING}:
        return None
    error = f"{died.exception}: {died.message}" if died.message else died.exception
    return Cause(
        "worker-lost",
        "likely" if State.STUCK in states else "possible",
        [task],
        lambda culprits, _: (
            f"{culprits} died of {died.exception}, and {wording.subject(waiters).waits} for it"
        ),
        evidence=[error, "asyncio logs a task's error only once nothing refers to the task"],
        help=["run it in a TaskGroup, or catch its error and pass that on to those who wait"],
        fault="code",
    )


def explain_orphan(task: ThreadNode, graph: WaitGraph) -> Cause | None:
    """All that could end its wait has been read, and none of it refers to what it waits for."""
    handoff, thread = task.record.handoff, task.loop_thread
    if not (handoff and thread) or task.motion is not Motion.BLOCKED or task.wakes_in is not None:
        return None
    if (
        task.awaits_future
        or releasers.may_be_called_back(task)
        or not known.has_own_code(task.frames)
    ):
        return None
    if idling.only_stays_alive(task) or solve(graph, [task]).state(task) is not State.STUCK:
        return None
    what = (
        "a queue"
        if handoff.kind.startswith("queue")
        else f"{'an' if handoff.is_event else 'a'} {handoff.kind}"
    )
    return Cause(
        "worker-lost",
        "likely",
        [task],
        lambda culprits, _: f"{culprits.waits} on {what} that nothing is left to serve",
        evidence=["no task, thread or timer can reach it; one that has ended may have logged why"],
        help=[
            "await the task that should serve it, as a TaskGroup does, and serve it on every path"
        ],
        fault="code",
    )
