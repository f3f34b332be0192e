"""The threads, child processes, event loops and errors to which the code around a wait refers."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Collection, Iterator, Mapping, Sequence

from hangscope import frames as known
from hangscope.memory.frames import LiveFrame
from hangscope.memory.objects import Interpreter
from hangscope.memory.reader import UNEXPECTED
from hangscope.memory.references import references
from hangscope.model.capture import EndedWorker, Thread
from hangscope.plugins.sample import ProcessSample
from hangscope.plugins.threads.facts import ERROR, WORKERS, Worker
from hangscope.plugins.threads.read_handoffs import library_call, own_frames

_MOST_FRAMES, _MOST_OBJECTS, _DEEPEST, _MOST_WORKERS = 6, 120, 3, 8
_LONGEST_MESSAGE = 200
_ORDINARY = re.compile(r".*(Empty|Full|Warning|StopIteration|CancelledError|BlockingIOError)")
_PRIMITIVES = ("/threading.py", "/queue.py", "/synchronize.py", "/asyncio/locks.py")


def note_workers(sample: ProcessSample, thread: Thread, frames: Sequence[LiveFrame]) -> None:
    """Note the workers nearest to a thread's wait, going outward to the user's line."""
    python = sample.python
    own = thread.tid if thread.task is None else thread.task.loop
    others = {ident for ident, other in sample.threads.items() if other.tid != own}
    selves = sample.threads.keys() - others
    for live in _callers(frames):
        named = [*live.variables.items(), *live.used_globals()]
        found: dict[int, list[Worker]] = {}
        for near in references(python, named, deepest=_DEEPEST, most=_MOST_OBJECTS):
            with contextlib.suppress(*UNEXPECTED):
                worker = _worker(python, near.address, near.attributes, others, selves)
                if (task := sample.tasks.get(near.address)) and task is not thread:
                    worker = (
                        Worker(task.name, "", tid=task.tid)
                        if known.has_own_code(task.frames)
                        else None
                    )
                elif worker and "_daemonic" in near.attributes and not worker.has_ended:
                    worker.tid = sample.threads[python.integer(near.attributes["_ident"]) or 0].tid
                if worker:
                    worker.reference = near.kind if near.name == "self" else near.name
                    found.setdefault(near.depth, []).append(worker)
        if found:
            thread.note(
                WORKERS, [*found[min(found)], *found.get(min(found) + 1, ())][:_MOST_WORKERS]
            )
            return


def note_error(sample: ProcessSample, thread: Thread, frames: Sequence[LiveFrame]) -> None:
    """Note an exception that the code around a wait has at hand, as a loop of retries has."""
    python = sample.python
    for live in _callers(frames):
        variables = live.variables.items()
        for near in references(python, variables, deepest=_DEEPEST - 1, most=_MOST_OBJECTS // 2):
            if python.is_exception(near.address) and not _ORDINARY.fullmatch(near.kind):
                message = python.message(near.address).partition("\n")[0][:_LONGEST_MESSAGE]
                thread.note(ERROR, (near.name, f"{near.kind}: {message}".removesuffix(": ")))
                return


def _callers(frames: Sequence[LiveFrame]) -> list[LiveFrame]:
    """Return the frames around a wait, from its primitive's caller outward to the user's line."""
    inner = frames[-len(library_call(frames)) - 1 :]
    return [f for f in reversed(inner) if not f.frame.file.endswith(_PRIMITIVES)][:_MOST_FRAMES]


def ended_workers(
    python: Interpreter, frames: Sequence[LiveFrame], idents: Collection[int]
) -> Iterator[EndedWorker]:
    """Yield the threads and processes that a waiting thread's own code names, and that are over."""
    for address in {address for live in own_frames(frames) for address in live.nearby()}:
        with contextlib.suppress(*UNEXPECTED):
            if python.type_name(address) in ("module", "type", "int", "str"):
                continue
            attributes = python.attributes(address)
            worker = _worker(python, address, attributes, idents) if "_name" in attributes else None
            if worker and worker.has_ended:
                yield EndedWorker(worker.name, worker.pid, worker.exit_status)


def _main_ident(python: Interpreter) -> float | None:
    return python.number(python.follow(python.module("threading").get("_main_thread"), "_ident"))


def _worker(
    python: Interpreter,
    address: int,
    attributes: Mapping[str, int],
    idents: Collection[int],
    selves: Collection[int] = (),
) -> Worker | None:
    """Describe an object that is a started thread, process or loop. `selves` is the waiter."""
    name = (python.string(attributes["_name"]) if "_name" in attributes else None) or ""
    if "_daemonic" in attributes:
        ident = python.integer(attributes["_ident"])
        # A later thread may have been given its ident.
        is_known = address in dict(python.items(python.module("threading")["_active"])).values()
        if is_known and ident in selves:
            return Worker(name, "", is_self=True) if ident != _main_ident(python) else None
        return Worker(name, "", has_ended=not (is_known and ident in idents)) if ident else None
    if "_thread_id" in attributes and "_ready" in attributes:
        ident = python.integer(attributes["_thread_id"])
        is_needed = ident in idents or (ident not in selves and python.length(attributes["_ready"]))
        return Worker("", "", has_ended=ident not in idents, is_loop=True) if is_needed else None
    child = python.attributes(attributes["_popen"]) if "_popen" in attributes else attributes
    if ("_popen" in attributes or "_child_created" in attributes) and "returncode" in child:
        status = python.integer(child["returncode"])
        return Worker(name, "", status is not None, python.integer(child["pid"]), status)
    return None
