"""Pools of threads, connections or tokens: how large each is, and who has its places."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping, Sequence

from hangscope import frames as known
from hangscope.memory.frames import LiveFrame, function_parts
from hangscope.memory.objects import Interpreter
from hangscope.memory.references import references
from hangscope.model.capture import Thread
from hangscope.patterns import FramePattern, bare_name
from hangscope.plugins.sample import ProcessSample
from hangscope.plugins.threads.facts import EXECUTOR, LIMITER, Executor, Limiter
from hangscope.plugins.threads.read_handoffs import library_call

# The words of libraries for a pool, for asking it for a place, and for its size.
_POOL = re.compile(r"Pool(?!Executor|Request)|Limiter|Connector|Semaphore")
_ASKING = re.compile(r"(^|_)(get|acquire|connect|check_?out|borrow|request|aenter|enter)|conn")
_SIZE = re.compile(
    r"max_?(size|conn(ection)?s?|pool_size|overflow|clients|concurrency)|limit(_per_host)?"
    r"|pool_size|total_tokens|capacity|initial_value"
)
_LIMITER = FramePattern(
    "anyio/", "acquire_on_behalf_of"
)  # whose holders the task is known to await
_NEAREST_FRAMES, _MOST_OBJECTS, _DEEPEST, _MOST_THREADS, _MOST_BASES = 4, 600, 6, 64, 8


def note_executors(sample: ProcessSample) -> None:
    """Note on each busy thread of a ThreadPoolExecutor with a backlog how large that is."""
    python, found = sample.python, dict[int, Executor | None]()
    for thread, frames in sample.stacks:
        for live in (live for live in frames[:-1] if known.EXECUTOR_THREAD.matches(live.frame)):
            if (queue := live.variables["work_queue"]) not in found:
                (executor,) = python.contents(live.variables["executor_reference"])
                size = python.number(python.follow(executor, "_max_workers"))
                queued = sum(python.kind_of(task) != "NoneType" for task in python.contents(queue))
                found[queue] = Executor(hex(queue), int(size), queued) if size and queued else None
            thread.note(EXECUTOR, found[queue])


def note_limiter(sample: ProcessSample, thread: Thread, frames: Sequence[LiveFrame]) -> None:
    """Note the library's pool in which a thread waits for a place, if it does."""
    is_semaphore = thread.lock is not None and thread.lock.kind == "Semaphore"
    is_thread_pool = bool(thread.task and thread.awaits) and _LIMITER.find(thread.frames[-2:])
    if not (thread.handoff or is_semaphore or is_thread_pool):
        return
    python = sample.python
    library = [live for live in library_call(frames) if known.package_of(live.frame.file)]
    owners = [live.variables["self"] for live in library if "self" in live.variables]
    for live in library[::-1][:_NEAREST_FRAMES]:
        pool = live.variables.get("self", 0)
        if not (_POOL.search(python.kind_of(pool)) and _ASKING.search(bare_name(live.frame))):
            continue
        if sizes := _sizes(python, pool):
            holders = [] if thread.awaits else list(_holders(sample, thread, pool, owners))
            limiter = Limiter(python.kind_of(pool), sizes, _settings(python, pool), holders)
            thread.note(LIMITER, limiter)
            return


def _sizes(python: Interpreter, pool: int) -> dict[str, int]:
    """Return the limits that a pool keeps, itself or in its queue or options."""
    parts = references(python, [("", pool)], deepest=1, most=_MOST_BASES * 4)
    sizes: dict[str, int] = {}
    for name, value in (item for part in parts for item in part.attributes.items()):
        if _SIZE.fullmatch(name := name.lstrip("_")) and (python.integer(value) or 0) > 0:
            sizes.setdefault(name, python.integer(value) or 0)
    return sizes


def _settings(python: Interpreter, pool: int) -> list[str]:
    """Return the parameters that size a pool, from the nearest `__init__` that has any."""
    classes = [python.memory.word(pool + 8)]
    for own in classes:
        start = (python.class_members(own) or {}).get("__init__", 0)
        if python.kind_of(start) == "function":
            names = function_parts(python, start)[0].variable_names
            if settings := list(filter(_SIZE.fullmatch, names)):
                return settings
        classes += python.base_classes(own)[: _MOST_BASES - len(classes)]
    return []


def _holders(
    sample: ProcessSample, waiter: Thread, pool: int, owners: Collection[int]
) -> Iterator[tuple[int, str]]:
    """Yield a thread and its variable for each object that has a place in the pool.

    Such an object refers to the pool, and is not one of the `owners` through which it is asked.
    """
    python, taken = sample.python, {pool, *owners}
    stacks = sorted(sample.stacks, key=lambda pair: pair[0] is not waiter)
    place = waiter.frames[-1].position
    for thread, frames in stacks[:_MOST_THREADS]:
        is_asking = thread.frames[-1].position == place
        if not is_asking and any(live.variables.get("self") == pool for live in frames):
            yield thread.tid, ""
            continue
        variables = [item for live in frames for item in _own_variables(live).items()]
        leases = set[str]()
        for near in references(
            python, variables, deepest=_DEEPEST, most=_MOST_OBJECTS, avoiding=taken
        ):
            is_lease = near.kind not in ("dict", "list", "tuple", "method", "cell")
            if is_lease and pool in (*near.attributes.values(), *near.items):
                leases = leases or {near.kind}  # what it leads to in turn is the same place
                if near.kind in leases:
                    taken.add(near.address)
                    yield thread.tid, near.start


def _own_variables(live: LiveFrame) -> Mapping[str, int]:
    if not known.has_own_code([live.frame]):
        return {}
    return live.globals if live.frame.function == "<module>" else live.variables
