"""Pipes that nobody empties."""

from __future__ import annotations

from hangscope.analyzers import context, wording
from hangscope.analyzers.activity import activity_of
from hangscope.analyzers.cause import Cause
from hangscope.analyzers.graph import Cycle, WaitGraph
from hangscope.analyzers.liveness import Kind
from hangscope.analyzers.releasers import other_readers
from hangscope.analyzers.thread import ThreadNode
from hangscope.frames import PROCESS_MESSAGE
from hangscope.model.diagnosis import Confidence


def explain_pipe_cycle(cycle: Cycle, graph: WaitGraph) -> Cause | None:
    if not (cycle.waiting_for(Kind.FULL_PIPE) and cycle.is_closed):
        return None
    members = cycle.threads
    writers = [thread for thread in members if graph.waits[thread].kind == Kind.FULL_PIPE]
    writer = next((w for w in writers if not set(graph.targets(w)) & set(writers)), writers[0])
    readers = [thread for thread in members if thread in graph.targets(writer)]
    is_queue = any(PROCESS_MESSAGE.matches(frame) for frame in writer.frames)
    child = wording.subject([writer.job.main(writer.process)])
    parent = wording.subject(readers)
    advice = "read the output while waiting: `communicate()` or `subprocess.run`, not `wait()`"
    confidence: Confidence = "confirmed" if all(a.wakes_in is None for a in members) else "likely"
    if set(other_readers(writer, readers)) - {*members, *graph.nearby_waiters(writer)}:
        confidence = "possible"  # another thread may be reading, slowly
    return Cause(
        "pipe-full",
        confidence,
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


def explain_unread_pipe(thread: ThreadNode, graph: WaitGraph) -> Cause | None:
    """The reader is outside the job, or is itself stuck for no better reason."""
    if context.own_wait(thread, graph) == Kind.FULL_PIPE:
        summary = "cannot write to a full pipe, whose reader is outside the job"
    elif context.waiters_by(Kind.FULL_PIPE, thread, graph) and not thread.motion.is_work:
        summary = f"is {activity_of(thread)}, and does not read the pipe that another has filled"
    else:
        return None
    if thread.ends_soon:
        return None
    return Cause(
        "pipe-full",
        "possible",
        [thread],
        lambda culprits, _: f"{culprits} {summary}",
        help=["keep reading that pipe, or send the output to a file"],
    )
