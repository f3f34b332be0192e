"""The mpi4py method in which a thread is, from its frame's evaluation stack. mpi4py 3 and 4."""

from __future__ import annotations

import ast
import contextlib

from hangscope.memory.frames import LiveFrame, native_method
from hangscope.memory.objects import Interpreter
from hangscope.memory.process import ProcessMemory
from hangscope.memory.reader import UNEXPECTED, Unreadable
from hangscope.plugins.mpi.facts import IS_FINALIZING, MPI_CALL, OPERATIONS, MpiCall
from hangscope.plugins.plugin import Readers
from hangscope.plugins.sample import LiveProcess, ProcessSample

_PREFIX = "mpi4py.MPI."
_OF_CLASS = ("waitall", "waitany")  # called on `Request` itself


def note_mpi_calls(sample: ProcessSample) -> None:
    world = sample.python.module("mpi4py.MPI").get("COMM_WORLD")
    for thread, frames in sample.stacks if world else ():
        with contextlib.suppress(Unreadable):
            if not thread.task and not (thread.lock or thread.handoff):
                thread.note(MPI_CALL, _call(sample, frames[-1], world or 0))


def _call(sample: ProcessSample, live: LiveFrame, world: int) -> MpiCall | None:
    """Return the mpi4py call that a frame is making, from its evaluation stack.

    Slots above the stack's top are stale, so the source line must name the method too.
    """
    python, slots = sample.python, live.stack
    calls = {
        node.func.attr: node
        for node in sample.calls_at(live.frame)
        if isinstance(node.func, ast.Attribute)
    }
    for index, slot in enumerate(slots):
        if (method := native_method(python, slot)) is None or method[0] not in calls:
            continue
        name, owner = method
        arguments = slots[index + 1 :]
        owner, arguments = (
            (owner, arguments) if owner else (arguments[0] if arguments else 0, arguments[1:])
        )
        if name.lower() not in OPERATIONS or not (
            python.kind_of(owner).startswith(_PREFIX) or name.lower() in _OF_CLASS
        ):
            continue
        call = MpiCall(name, owner == world or not python.kind_of(owner).endswith("comm"))
        _, keyword, place = OPERATIONS[name.lower()]
        if keyword and owner == world:
            place += name[0].isupper() and name.lower() != "bcast" and keyword == "root"
            peer = _argument(python, calls[name], arguments, keyword, place)
            call.peer = 0 if peer is None and keyword == "root" else peer
            call.tag = (
                0
                if keyword == "root"
                else _argument(python, calls[name], arguments, "tag", place + 1) or 0
            )
        return call
    return None


def _argument(
    python: Interpreter, call: ast.Call, values: list[int], keyword: str, place: int
) -> int | None:
    """Return an integer argument of `call`, or None if it is unknown or a wildcard (negative).

    `values` are the arguments on the evaluation stack, which lie in the order of the source.
    """
    keywords = [given.arg for given in call.keywords]
    if None in keywords or any(isinstance(given, ast.Starred) for given in call.args):
        return None
    if keyword in keywords:
        place = len(call.args) + keywords.index(keyword)
    elif place >= len(call.args):
        return None
    number = python.integer(values[place]) if place < len(values) else None
    return number if number is not None and number >= 0 else None


def note_finalizing(process: LiveProcess) -> None:
    """Note whether the process's Python has shut down while mpi4py is still loaded.

    mpi4py then calls MPI_Finalize, which waits for all ranks.
    """
    has_stacks = any(thread.samples[-1].stack is not None for thread in process.threads)
    process.has_finished_python = not has_stacks and _has_only_mpi_left(process.memory)
    process.note(IS_FINALIZING, process.has_finished_python or None)


def _has_only_mpi_left(memory: ProcessMemory) -> bool:
    library = next((own for name, own in memory.libraries.items() if name.startswith("MPI.")), None)
    if library is None or not memory.words_or_none(library.base, 1):  # closed to us, or gone
        return False
    with contextlib.suppress(Unreadable):
        Interpreter(memory)
        return False
    return True


READERS = Readers(
    threads=[note_mpi_calls], after_stacks=[note_finalizing], ignored_errors=UNEXPECTED
)
