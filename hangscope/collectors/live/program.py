"""What the interpreter says of its program as a whole: its threads, and how it ended."""

from __future__ import annotations

import contextlib
import re
from dataclasses import dataclass, field

from hangscope.memory.objects import Interpreter
from hangscope.memory.reader import Unreadable
from hangscope.model.capture import EndedWorker

_NUMBERED = re.compile(r"MainProcess|\w+-[\d:]+")


@dataclass
class ProgramState:
    """What was read of the process as a whole."""

    exception: str | None = None
    exception_message: str = ""
    title: str = ""  # the name that multiprocessing was given for it
    is_in_program: bool = False
    has_started_threads: bool = False
    has_unflushed_output: bool = False
    ended_workers: list[EndedWorker] = field(default_factory=list)


def read_program(python: Interpreter) -> ProgramState:
    """Return the program's state. What cannot be read keeps its default."""
    program = ProgramState()
    with contextlib.suppress(Unreadable, KeyError):
        program.exception = _unhandled_exception(python)
        program.is_in_program = _is_in_program(python)
        program.has_started_threads = _has_started_threads(python)
        program.exception_message = _exception_message(python)
        program.title = _given_name(python)
        program.has_unflushed_output = _has_unflushed_output(python)
    return program


def _has_unflushed_output(python: Interpreter) -> bool:
    """Whether `sys.stdout` holds text that it has not yet written.

    After its settings, a write-only TextIOWrapper refers to no other text than that.
    """
    output = python.module("sys")["stdout"]
    fields = (
        python.memory.words(output + 112, 6)
        if python.type_name(output) == "_io.TextIOWrapper"
        else ()
    )
    return any(python.kind_of(field) in ("str", "bytes", "list") for field in fields)


def _given_name(python: Interpreter) -> str:
    name = python.follow(python.module("multiprocessing.process").get("_current_process"), "_name")
    text = (python.string(name) if name else None) or ""
    return "" if _NUMBERED.fullmatch(text) else text


def _has_started_threads(python: Interpreter) -> bool:
    """Whether the program has made a thread that threading named, going by the names' counter."""
    counter = python.module("threading").get("_counter")
    count = python.memory.word(counter + 24) if counter else 0
    is_count = count and python.type_name(count) == "itertools.count"
    return bool(is_count) and python.memory.word(count + 16) > 1


def _unhandled_exception(python: Interpreter) -> str | None:
    error = python.module("sys").get("last_value")
    return python.type_name(error) if error else None


def _exception_message(python: Interpreter) -> str:
    error = python.module("sys").get("last_value")
    return python.message(error) if error else ""


def _is_in_program(python: Interpreter) -> bool:
    flag = python.module("threading").get("_SHUTTING_DOWN")
    return flag is not None and not python.is_true(flag)
