"""Ranks that left the others' way to handle an exception or a signal, and are stuck in that."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from hangscope.analyzers import wording
from hangscope.analyzers.calls import current_call
from hangscope.analyzers.label import Label
from hangscope.analyzers.liveness import Basis, State
from hangscope.analyzers.obstacle import Obstacle
from hangscope.analyzers.thread import ThreadNode
from hangscope.frames import user_frames
from hangscope.model.capture import Crash
from hangscope.patterns import bare_name

# These only end an iteration.
_ORDINARY = ("StopIteration", "StopAsyncIteration", "GeneratorExit")
_MOST_FINISHED = 4  # a handler's own collectives may pair up with others of the same size


def in_handlers(threads: Iterable[ThreadNode], basis: Basis) -> Obstacle | None:
    """Blame those of these deadlocked ranks that are in a handler, if the rest are not."""
    mains = list(dict.fromkeys(thread.job.main(thread.process) for thread in threads))
    handling = [thread for thread in mains if is_diverted(thread)]
    if not handling or len(handling) == len(mains):
        return None
    return Obstacle(State.STUCK, basis, explain_handler(handling), handling)


def is_diverted(thread: ThreadNode) -> bool:
    return bool(thread.record.signal or (_own_error(thread) and not _works_in_handler(thread)))


def _own_error(thread: ThreadNode) -> Crash | None:
    """Return the exception that it handles, unless that came from another rank's failure."""
    error = thread.record.handling
    if error is None or error.kind in _ORDINARY or not thread.frames:
        return None
    return None if any(peer.search(error.text) for peer in thread.job.rules.peer_errors) else error


def _works_in_handler(thread: ThreadNode) -> bool:
    """Whether it has long worked with the others from there, as in `except OSError: train()`."""
    error, variables = thread.record.handling, thread.process.variables
    if not (error and error.frames and variables):
        return False
    catcher = error.frames[0].file, bare_name(error.frames[0])
    lines = {f.position for f in thread.frames if (f.file, bare_name(f)) == catcher}
    paths = {key for key, own in variables.stacks.items() if any(f[:2] in lines for f in own)}
    made = (op for group in thread.process.groups for op in group.operations)
    return sum(op.is_done and op.path in paths for op in made) > _MOST_FINISHED


def explain_handler(threads: Sequence[ThreadNode]) -> Label:
    first = threads[0]
    if (error := _own_error(first)) is None:
        name = wording.signal_name(first.record.signal or 0)
        return Label(
            "stuck-in-handler",
            lambda who, _: f"{who.is_} stuck in a handler of {name}, and the other ranks are not",
            help=["only set a flag in the handler, and have all ranks agree on it between steps"],
            fault="code",
        )
    calls = filter(None, [current_call(first)] * (not first.issued_from))
    raised = [first.locate(frame) for frame in user_frames(error.frames)[-1:]]
    return Label(
        "stuck-in-handler",
        lambda who, _: f"{who} raised {error.kind}, and {who.verb('is', 'are')} stuck handling it",
        evidence=[error.text] * bool(error.message),
        help=[
            f"fix that {error.kind}: the hang follows from it",
            *(f"a rank that has failed alone must not call {call.label}" for call in calls),
        ],
        location=raised[0] if raised else None,
        observation="raised here",
        shown=first,
    )


def notes(thread: ThreadNode) -> Iterator[str]:
    """Say what a stuck thread handles, where its finding is about something else."""
    who = wording.thread_name(thread)
    if error := _own_error(thread):
        where = [f", raised at {thread.locate(frame)}" for frame in user_frames(error.frames)[-1:]]
        yield f"{who} is handling {error.text.removesuffix(': ')}{''.join(where)}"
    elif number := thread.record.signal:
        yield f"{who} is in a handler of {wording.signal_name(number)}"
