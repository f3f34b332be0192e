"""The mpi4py method in which a thread is, from its frame's evaluation stack. mpi4py 3 and 4."""

from __future__ import annotations

import ast
import contextlib
import re

from hangscope.memory.frames import LiveFrame, native_method
from hangscope.memory.objects import Interpreter
from hangscope.memory.process import ProcessMemory
from hangscope.memory.reader import UNEXPECTED, Unreadable
from hangscope.plugins.mpi.facts import IS_FINALIZING, MPI_CALL, OPERATIONS, MpiCall
from hangscope.plugins.plugin import Readers
from hangscope.plugins.sample import LiveProcess, ProcessSample

_PREFIX = "mpi4py.MPI."
# The standard names its calls by rule. These return at once, whoever else calls what.
_LOCAL = re.compile(r"(?i)i|get_|test|abort|\w+_init$|\w+_local$")
# Of a window's and a file's calls, these need all who share it. A file's others need nobody.
_SHARED = re.compile(r"Win\.(Fence|Free)|File\.(Close|Sync|Set_|\w+_(all|ordered))")
_OF_A_SUBGROUP = "Create_group"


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
        count = len(calls[name].args) + len(calls[name].keywords)
        if slot == python.module("mpi4py.MPI").get("Finalize"):
            return MpiCall(name)
        if (kind := _class_of(python, owner)) and not _LOCAL.match(name):
            if kind.lower().endswith("comm"):
                return _of_communicator(python, calls[name], name, arguments, owner == world)
            return _of_other(python, kind, name, arguments[:count], world)
    return None


def _class_of(python: Interpreter, owner: int) -> str:
    """Return the name of mpi4py's class that `owner` is or has, or else an empty string."""
    kind = python.kind_of(owner)
    kind = python.name_of_type(owner) if kind == "type" else kind
    return kind.removeprefix(_PREFIX) if kind.startswith(_PREFIX) else ""


def _of_communicator(
    python: Interpreter, node: ast.Call, name: str, arguments: list[int], is_world: bool
) -> MpiCall:
    call = MpiCall(name, is_world and name != _OF_A_SUBGROUP)
    _, keyword, place = OPERATIONS.get(name.lower(), ("", "", 0))
    if keyword and is_world:
        place += name[0].isupper() and name.lower() != "bcast" and keyword == "root"
        call.peer = _argument(python, node, arguments, keyword, place)
        if keyword == "root":
            call.peer = call.peer or 0
        else:
            call.tag = _argument(python, node, arguments, "tag", place + 1) or 0
    return call


def _of_other(
    python: Interpreter, kind: str, name: str, arguments: list[int], world: int
) -> MpiCall | None:
    """Return a call on a request, message, window or file, if it waits for other ranks."""
    method = f"{kind}.{name}"
    if given := [a for a in arguments if _class_of(python, a).lower().endswith("comm")]:
        return MpiCall(method, given[0] == world)
    if _SHARED.match(method):
        return MpiCall(method, is_world=False)
    if kind in ("Win", "Message") or kind.lower().endswith("request"):
        return MpiCall(method if kind == "Win" else name, is_transfer=True)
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
