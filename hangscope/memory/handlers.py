"""What a thread is handling: an exception that has not been printed yet, or a signal."""

from __future__ import annotations

from collections.abc import Sequence

from hangscope.memory.coroutines import Coroutines
from hangscope.memory.frames import LiveFrame
from hangscope.memory.objects import Interpreter
from hangscope.model.capture import Crash

_FIELDS = range(96, 168, 8)  # of a thread's state, one of which points to what it handles
_STATE_BYTES, _MOST_GENERATORS = 512, 32
_SIGNALS = range(1, 65)


def handled_exception(python: Interpreter, state: int) -> Crash | None:
    """Return the exception of the innermost `except`, `finally` or `__exit__` that a thread is in.

    Each running generator adds a record of that, and the last record lies within the state itself.
    """
    value, previous = (at // 8 for at in python.layout.handled)
    for record in python.memory.words(state + _FIELDS.start, len(_FIELDS)):
        handled = []
        for _ in range(_MOST_GENERATORS):
            if not (words := python.memory.words_or_none(record, previous + 1)):
                break
            handled.append(words[value])
            if not words[previous] and 0 < record - state < _STATE_BYTES:
                errors = (e for e in handled if python.kind_of(e) and python.is_exception(e))
                return next((_describe(python, error) for error in errors), None)
            record = words[previous]
    return None


def _describe(python: Interpreter, error: int) -> Crash:
    reader = Coroutines(python)
    frames = list(map(reader.frame, reader.traceback(error)))
    return Crash(python.type_name(error).rpartition(".")[2], python.message(error), frames)


def handled_signal(python: Interpreter, frames: Sequence[LiveFrame]) -> int | None:
    """Return the signal whose handler is among the frames.

    A handler is called with that number and with the frame which it has interrupted.
    """
    for caller, live in zip(frames, frames[1:], strict=False):
        arguments = list(live.variables.values())[:3]
        packed = [item for argument in arguments for item in python.elements(argument)[:2]]
        for own in (arguments, packed):
            for number, frame in zip(own, own[1:], strict=False):
                if python.type_name(frame) == "frame" and python.integer(number) in _SIGNALS:
                    is_inline = python.layout.generator_frame is not None
                    if caller.address == (python.memory.word(frame + 24) if is_inline else frame):
                        return python.integer(number)
    return None
