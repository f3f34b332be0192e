"""Results that will never come, and pipes that nobody empties."""

from __future__ import annotations

from collections.abc import Sequence

from hangscope.analyzers import wording
from hangscope.analyzers.causes import context
from hangscope.analyzers.causes.cause import Cause
from hangscope.analyzers.graph import WaitGraph
from hangscope.analyzers.job import Actor
from hangscope.analyzers.motion import Motion
from hangscope.analyzers.waits.workers import POOL_RESULT, pool_workers
from hangscope.diagnosis import Confidence
from hangscope.frames import PROCESS_MESSAGE

_REPLACED_SECONDS = 0.1  # a pool's first workers all start within moments of each other
_WATCH_WORKERS = "wait with a timeout and check that the worker is alive, or use concurrent.futures"


def explain_dead_worker(actor: Actor, graph: WaitGraph) -> Cause | None:
    waiters = context.waiters_by("message", actor, graph)
    if actor.process.state != "zombie" or not waiters or context.ends_soon(waiters[0]):
        return None
    how, parent = wording.ended(actor.process.exit_status), wording.subject(waiters)
    return Cause(
        "worker-lost",
        "likely",
        [actor],
        lambda culprits, _: f"{culprits} {how}, and {parent.waits} for a result",
        help=[_WATCH_WORKERS],
    )


def explain_lost_result(actor: Actor, graph: WaitGraph) -> Cause | None:
    """The worker is gone without a trace in the process table, so the waiter stands for it."""
    if actor.motion is not Motion.BLOCKED and not actor.innermost_loop:
        return None
    if context.ends_soon(actor) or actor.motion.is_work or not actor.is_alive:
        return None
    kind, handoff, ended = (
        context.own_wait(actor, graph),
        actor.thread.handoff,
        actor.process.ended_workers,
    )
    confidence: Confidence = "likely"
    if kind == "pool":
        ages = sorted(worker.process.age for worker in pool_workers(actor))
        evidence = ["every worker of the pool is idle, so none has the task"]
        if ages and ages[-1] - ages[0] > _REPLACED_SECONDS:
            evidence.append("the pool has replaced a worker; how that one died is not recorded")
        else:
            confidence = "possible"
        what, advice = "a pool worker", "find out why it ended, and wait with a timeout"
        if actor.is_in(POOL_RESULT):
            advice = "use ProcessPoolExecutor, which raises when a worker dies"
    elif kind == "message":
        children = [worker for worker in ended if worker.pid]
        evidence = [f"{w.name} (pid {w.pid}) {wording.ended(w.exit_status)}" for w in children[:2]]
        evidence = evidence or ["no other process has the sending end"]
        confidence = "likely" if children else "possible"
        what, advice = "a process", _WATCH_WORKERS
    elif handoff and not any(
        other.user_frames and handoff.key in other.thread.serves and other.thread.handoff != handoff
        for other in actor.siblings
    ):
        threads = [worker.name for worker in ended if not worker.pid]
        is_alone = not any(other.user_frames and not other.is_main for other in actor.siblings)
        if not (
            threads or (handoff.kind != "event" and is_alone and actor.process.has_started_threads)
        ):
            return None
        if not actor.is_main and not graph.waiters.get(actor):
            return None
        evidence = [
            f"thread {name} has ended; an error of its would be in the log" for name in threads[:2]
        ]
        evidence = evidence or ["no thread is left that uses this queue"]
        confidence = "likely" if threads and is_alone else "possible"
        what, advice = (
            "a thread",
            "pass the thread's exception on to its waiter, as concurrent.futures does",
        )
    else:
        return None
    return Cause(
        "worker-lost",
        confidence,
        [actor],
        lambda culprits, _: f"{culprits.waits} for {what} that has ended",
        evidence=evidence,
        help=[advice],
    )


def explain_pipe_cycle(members: Sequence[Actor], graph: WaitGraph) -> Cause:
    writers = [actor for actor in members if graph.waits[actor].kind == "full pipe"]
    writer = next((w for w in writers if not set(graph.targets(w)) & set(writers)), writers[0])
    readers = [actor for actor in members if actor in graph.targets(writer)]
    is_queue = any(PROCESS_MESSAGE.matches(frame) for frame in writer.frames)
    child = wording.subject([writer.job.main(writer.process)])
    parent = wording.subject(readers)
    advice = "read the output while waiting: `communicate()` or `subprocess.run`, not `wait()`"
    return Cause(
        "pipe-full",
        "confirmed" if all(actor.wakes_in is None for actor in members) else "likely",
        # The parent first: its line is the one to change.
        [*readers, writer],
        lambda *_: (
            f"{child} cannot write to a full pipe, while {parent.waits} for it and does not read"
        ),
        help=[
            "get everything from the queue before joining the process that fills it"
            if is_queue
            else advice
        ],
    )


def explain_unread_pipe(actor: Actor, graph: WaitGraph) -> Cause | None:
    """The reader is outside the job, or is itself stuck for no better reason."""
    if context.own_wait(actor, graph) == "full pipe":
        summary = "cannot write to a full pipe, whose reader is outside the job"
    elif context.waiters_by("full pipe", actor, graph) and not actor.motion.is_work:
        summary = (
            f"is {wording.activity(actor)}, and does not read the pipe that another has filled"
        )
    else:
        return None
    if context.ends_soon(actor):
        return None
    return Cause(
        "pipe-full",
        "possible",
        [actor],
        lambda culprits, _: f"{culprits} {summary}",
        help=["keep reading that pipe, or send the output to a file"],
    )
