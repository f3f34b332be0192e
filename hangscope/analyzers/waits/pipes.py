"""A thread that is blocked on a pipe waits for the process at its other end."""

from __future__ import annotations

from hangscope import frames as known
from hangscope.analyzers.graph import Wait
from hangscope.analyzers.job import Actor
from hangscope.analyzers.waits.workers import is_helper, lost_children
from hangscope.model import Process

_WRITES = ("write", "writev", "sendto", "sendmsg")


def is_writing_to_pipe(actor: Actor) -> bool:
    kinds = {descriptor.kind for descriptor in actor.thread.descriptors}
    is_pipe = "pipe" in kinds or ("socket" in kinds and actor.is_in(known.PROCESS_MESSAGE))
    in_fifo = actor.thread.syscall is not None and "pipe_write" in (
        actor.thread.syscall.kernel_function or ""
    )
    return actor.syscall in _WRITES and (is_pipe or (in_fifo and "file" not in kinds))


def _other_ends(actor: Actor, end: str) -> list[Process]:
    """A fork copies every descriptor, so of those that have the end, parent and children count."""
    job, process = actor.job, actor.process
    family = [*filter(None, [job.parent(process)]), *job.descendants(process)]
    family = [other for other in family if not is_helper(job.main(other))]
    pipes = [
        descriptor.target for descriptor in actor.thread.descriptors if descriptor.kind == "pipe"
    ]
    if not pipes:  # a multiprocessing Pipe is a pair of sockets
        return [other for other in family if other.is_python and other.role != "launcher"]
    has_end = [other for other in family if any(end in other.pipes.get(pipe, "") for pipe in pipes)]
    children = [other for other in has_end if other is not job.parent(process)]
    return has_end if end == "r" or not children else children


def pipe_wait(actor: Actor) -> Wait | None:
    job = actor.job
    if is_writing_to_pipe(actor):
        readers = _other_ends(actor, "r")
        parent = [process for process in readers if process is job.parent(actor.process)]
        return Wait(
            list(map(job.main, parent or readers)), "writes to a full pipe", kind="full pipe"
        )
    kinds = {descriptor.kind for descriptor in actor.thread.descriptors}
    is_message = actor.is_in(known.PROCESS_MESSAGE) and bool(kinds & {"pipe", "socket"})
    is_output = kinds == {"pipe"} and all(d.number != 0 for d in actor.thread.descriptors)
    if not (is_message or is_output):
        return None
    writers = [
        job.main(process) for process in _other_ends(actor, "w") if process.state != "zombie"
    ]
    if is_message and not any(writer.motion.is_work for writer in writers):
        writers = lost_children(actor, others_remain=bool(writers)) or writers
    if not writers and not is_message:
        return None
    reason = "a message from another process" if is_message else "output from another process"
    return Wait(writers, reason, len(writers) == 1 and actor.wakes_in is None, kind="message")
