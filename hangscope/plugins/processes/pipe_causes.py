"""Pipes that nobody empties."""

from __future__ import annotations

from hangscope.analyzers import claims, wording
from hangscope.analyzers.activity import activity_of
from hangscope.analyzers.graph import Cycle, DeadEnd, WaitGraph
from hangscope.analyzers.label import Label
from hangscope.analyzers.liveness import Basis, Kind
from hangscope.analyzers.thread import ThreadNode
from hangscope.frames import PROCESS_MESSAGE


def explain_pipe_cycle(cycle: Cycle, graph: WaitGraph) -> Label | None:
    if not cycle.waiting_for(Kind.FULL_PIPE):
        return None
    *readers, writer = cycle.culprits
    is_queue = any(PROCESS_MESSAGE.matches(frame) for frame in writer.frames)
    child = wording.subject([writer.job.main(writer.process)])
    parent = wording.subject(readers)
    advice = "read the output while waiting: `communicate()` or `subprocess.run`, not `wait()`"
    return Label(
        "pipe-full",
        f"{child} cannot write to a full pipe, while {parent.waits} for it and does not read",
        help=[
            "get everything from the queue before joining the process that fills it"
            if is_queue
            else advice
        ],
    )


def foreign_reader(thread: ThreadNode, graph: WaitGraph) -> DeadEnd | None:
    """A full pipe whose reader is outside the job."""
    is_full = claims.own_wait(thread, graph) is Kind.FULL_PIPE and not thread.ends_soon
    return DeadEnd(Basis.GUESSED) if is_full else None


def explain_unread_pipe(thread: ThreadNode, graph: WaitGraph) -> Label | None:
    """The reader is outside the job, or is itself stuck for no better reason."""
    if claims.own_wait(thread, graph) == Kind.FULL_PIPE:
        summary = "cannot write to a full pipe, whose reader is outside the job"
    elif claims.waiters_by(Kind.FULL_PIPE, thread, graph) and not thread.motion.is_work:
        summary = f"is {activity_of(thread)}, and does not read the pipe that another has filled"
    else:
        return None
    return Label(
        "pipe-full",
        lambda culprits, _: f"{culprits} {summary}",
        help=["keep reading that pipe, or send the output to a file"],
    )
