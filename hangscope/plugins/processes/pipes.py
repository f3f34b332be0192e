"""Waits on a pipe for the process at its other end, and pipes that nobody empties."""

from __future__ import annotations

from hangscope import frames as known
from hangscope.analyzers import claims, libraries, wording
from hangscope.analyzers.activity import activity_of
from hangscope.analyzers.graph import Cycle, DeadEnd, WaitGraph
from hangscope.analyzers.initial_state import is_on_its_way
from hangscope.analyzers.label import Label
from hangscope.analyzers.liveness import Basis, Kind
from hangscope.analyzers.motion import Motion
from hangscope.analyzers.node import Wait
from hangscope.analyzers.releasers import any_of, other_readers
from hangscope.analyzers.thread import GONE, ThreadNode
from hangscope.frames import PROCESS_MESSAGE
from hangscope.model.capture import SHORT_WAIT, Process
from hangscope.plugins.processes.children import child_wait
from hangscope.plugins.processes.pools import is_helper, lost_children

_ITSELF = "its own process"
_STREAMS = {1: "stdout", 2: "stderr"}


def _is_writing_to_pipe(thread: ThreadNode) -> bool:
    kinds = {descriptor.kind for descriptor in thread.record.descriptors}
    is_pipe = "pipe" in kinds or ("socket" in kinds and thread.is_in(known.PROCESS_MESSAGE))
    return thread.is_in_write and is_pipe


def _other_ends(thread: ThreadNode, end: str) -> list[Process]:
    """Return the processes that most likely use the `end` ("r" or "w") of the thread's pipe.

    A fork copies every descriptor, so not all that have an end use it. Output most often goes up to
    a parent, and a parent reads from its children.
    """
    job, process = thread.job, thread.process
    parents, children = list(job.ancestors(process)), list(job.descendants(process))
    siblings = [
        other for parent in parents[:1] for other in job.children(parent) if other is not process
    ]
    pipes = [d.target for d in thread.record.descriptors if d.kind == "pipe"]

    def has_end(other: Process) -> bool:
        if is_helper(job.main(other)):
            return False
        if not pipes:  # a multiprocessing Pipe is a pair of sockets
            return other.is_python and other.role != "launcher"
        return any(end in other.pipes.get(pipe, "") for pipe in pipes)

    parent, children = list(filter(has_end, parents))[:1], list(filter(has_end, children))
    nearest = parent or children if end == "r" else children or parent
    return nearest or list(filter(has_end, siblings)) or list(filter(has_end, job.orphans(process)))


def _due_to_read(process: Process, writer: ThreadNode) -> ThreadNode:
    """Return the thread that should read: one that waits for the writer to end, or the main one."""
    job = writer.job
    line = [job.main(p) for p in (writer.process, *job.ancestors(writer.process))]
    joins = ((thread, child_wait(thread)) for thread in job.threads(process))
    joining = (thread for thread, wait in joins if wait and any(t in line for t in wait.on))
    return next(joining, job.main(process))


def _may_write(main: ThreadNode, pipes: list[str]) -> bool:
    """Return whether the code of `main`'s process may write to one of `pipes`.

    A fork has every pipe of its parent's, but its code can reach only some.
    """
    threads = (thread.record for thread in main.job.threads(main.process) if thread.frames)
    return not main.frames or any(
        not record.is_reach_known or any("w" in record.pipes.get(pipe, "") for pipe in pipes)
        for record in threads
    )


def pipe_wait(thread: ThreadNode) -> Wait | None:
    job = thread.job
    if _is_writing_to_pipe(thread):
        if thread.motion is not Motion.BLOCKED:
            return None  # someone reads, however slowly
        readers = [_due_to_read(process, thread) for process in _other_ends(thread, "r")]
        is_closed = bool(readers) and not other_readers(thread, readers)
        reason = "writes to a full pipe"
        return Wait(
            readers,
            reason,
            needs_all=False,
            is_closed=is_closed,
            is_withheld=True,
            kind=Kind.FULL_PIPE,
        )
    kinds = {descriptor.kind for descriptor in thread.record.descriptors}
    is_message = thread.is_in(known.PROCESS_MESSAGE) and bool(kinds & {"pipe", "socket"})
    is_output = kinds == {"pipe"} and all(d.number != 0 for d in thread.record.descriptors)
    if not (is_message or is_output):
        return None
    pipes = [descriptor.target for descriptor in thread.record.descriptors]
    own = [o for o in thread.siblings if any("w" in o.record.pipes.get(p, "") for p in pipes)]
    # The thread that started a sender can reach its pipe too, and does not stand in for it.
    has_lost_sender = is_message and (
        lost_children(thread, others_remain=False)
        or any(w.pid for w in thread.process.ended_workers)
    )
    own = [other for other in own if other.user_frames and not has_lost_sender]
    if own and not _other_ends(thread, "w"):
        return any_of(own, Basis.INFERRED, "data from another thread")
    writers = [
        job.main(process) for process in _other_ends(thread, "w") if process.state != "zombie"
    ]
    if is_message:
        writers = [writer for writer in writers if _may_write(writer, pipes)] or writers
    if is_message and not any(writer.motion.is_work for writer in writers):
        writers = lost_children(thread, others_remain=bool(writers)) or writers
    if not is_message and (not writers or _keepers(thread)):
        return None
    reason = "a message from another process" if is_message else "output from another process"
    return Wait(
        writers,
        reason,
        needs_all=False,
        is_closed=bool(writers),
        is_timed=thread.wakes_in is not None,
        kind=Kind.MESSAGE,
    )


def _keepers(reader: ThreadNode) -> list[str]:
    """Name those who keep open a pipe that a thread reads, though none of them is its writer.

    They are the reader itself, or what a child that has ended has left behind.
    """
    record, job = reader.record, reader.job
    pipes = [d.target for d in record.descriptors if d.kind == "pipe" and d.number != 0]
    is_reading = reader.motion is Motion.BLOCKED and not (reader.is_in_write or reader.is_due)
    if (
        not (pipes and is_reading)
        or len(pipes) < len(record.descriptors)
        or libraries.is_helper(reader)
    ):
        return []
    writers = [process for process in _other_ends(reader, "w") if process.state not in GONE]
    mains = list(map(job.main, writers))
    if reader.is_in(PROCESS_MESSAGE) or not all(process.is_orphan for process in writers):
        return []
    if not (writers or record.peer):
        is_own = all("w" in reader.process.pipes.get(pipe, "") for pipe in pipes)
        return [_ITSELF] * (is_own and not reader.siblings and not reader.stack.library)
    is_over = any(child.state == "zombie" for child in job.children(reader.process))
    if not is_over or any(map(is_on_its_way, mains)):
        return []
    others = [(p.pid, p.name) for p in writers] + [(p.pid, p.name) for p in [record.peer] if p]
    return [f"pid {pid} ({name})" for pid, name in dict.fromkeys(others)]


def held_open(thread: ThreadNode, graph: WaitGraph) -> DeadEnd | None:
    """Return a dead end for a read that waits for the end of a pipe which is only kept open."""
    if not (keepers := _keepers(thread)):
        return None
    is_sure = keepers == [_ITSELF] or thread.still_for > SHORT_WAIT
    return DeadEnd(Basis.INFERRED if is_sure else Basis.GUESSED)


def explain_open_pipe(thread: ThreadNode, graph: WaitGraph) -> Label | None:
    if not (keepers := _keepers(thread)):
        return None
    evidence = ["a pipe ends only once every copy of its writing end is closed"]
    advice = "close this process's copy of the writing end, once the child has it"
    if keepers != [_ITSELF]:
        evidence.insert(0, f"its child has ended, and has left {keepers[0]} behind with the pipe")
        advice = "have the child start that program with its output sent to a file or /dev/null"
    return Label(
        "pipe-held-open",
        lambda who, _: f"{who.waits} for the end of a pipe that {keepers[0]} keeps open",
        evidence=evidence,
        help=[advice],
    )


def explain_pipe_cycle(cycle: Cycle, graph: WaitGraph) -> Label | None:
    if not cycle.waiting_for(Kind.FULL_PIPE):
        return None
    *readers, writer = cycle.culprits
    is_queue = any(PROCESS_MESSAGE.matches(frame) for frame in writer.frames)
    child = wording.subject([writer.job.main(writer.process)])
    parent = wording.subject(readers)
    stream = _STREAMS.get(writer.record.descriptors[0].number, "output")
    advice = "read the output while waiting: `communicate()` or `subprocess.run`, not `wait()`"
    summary = f"{child} cannot write to a full pipe, while {parent.waits} for it and does not read"
    if is_queue:
        advice = "get everything from the queue before joining the process that fills it"
    elif all(graph.waits[reader].kind is Kind.FULL_PIPE for reader in readers):
        summary = f"{child} and {parent} each write to a full pipe that the other should read"
        advice = f"read the {stream} of {child} on another thread, or send it to a file"
    elif all(graph.waits[reader].kind is Kind.MESSAGE for reader in readers):
        advice = (
            f"read its {stream} at the same time, as `communicate()` does, or send it to a file"
        )
    elif library := libraries.library_of(readers[0]):
        advice = f"{library} does not read that pipe; have the child send its {stream} to a file"
    return Label("pipe-full", summary, help=[advice])


def foreign_reader(thread: ThreadNode, graph: WaitGraph) -> DeadEnd | None:
    """Return a dead end for a write to a full pipe whose reader is outside the job."""
    is_full = claims.own_wait(thread, graph) is Kind.FULL_PIPE and not thread.ends_soon
    return DeadEnd(Basis.GUESSED) if is_full else None


def explain_unread_pipe(thread: ThreadNode, graph: WaitGraph) -> Label | None:
    """Label a full pipe whose reader is outside the job, or is stuck for no better reason."""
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
