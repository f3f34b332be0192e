"""Finding the lock for which a thread waits, and the locks that it holds. CPython 3.9 to 3.15."""

from __future__ import annotations

import ast
import contextlib
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from hangscope import frames as known
from hangscope.memory.coroutines import Coroutines
from hangscope.memory.frames import LiveFrame, generator_slots
from hangscope.memory.objects import Interpreter
from hangscope.memory.process import ProcessMemory
from hangscope.memory.reader import Unreadable, looks_like_pointer
from hangscope.model.capture import Frame, Hold, Lock, Syscall, Thread
from hangscope.patterns import FramePattern, bare_name
from hangscope.plugins.threads.lock_sites import LockSites

_KINDS = {
    "_thread.lock": "Lock",
    "_thread.RLock": "RLock",
    "_multiprocessing.SemLock": "multiprocessing lock",
}
_SEMAPHORES = ("Semaphore", "BoundedSemaphore")
_WRAPPED_AS = ("_semlock", "_lock", "lock")  # by multiprocessing, Condition and logging
_BOUND = ("builtin_function_or_method", "method")
_UNBOUND = ("method_descriptor", "function", "cython_function_or_method")
_SEMAPHORE_WAIT = FramePattern("threading.py", "acquire")
# These block on a lock of their own, which stands for an event and is held by nobody.
_SIGNAL_WAIT = FramePattern("threading.py", "wait", "_wait_for_tstate_lock", "join", "_shutdown")
_CONDITION_WAITS = FramePattern("threading.py", "wait"), FramePattern("asyncio/locks.py", "wait")
_EXIT_STACKS = frozenset({"ExitStack", "AsyncExitStack"})
_IMPORTLIB = "<frozen importlib._bootstrap>"
_CONTENDED_MUTEX, _OWNER_BITS = 2, (1 << 30) - 1
_STACK_WORDS, _LOCK_WORDS = 160, 24


@dataclass(frozen=True)
class _Found:
    address: int
    kind: str
    key: str
    futex: int  # what a waiter sleeps on, or for a PyMutex, parks on


@dataclass
class LockReader:
    python: Interpreter
    tids: Mapping[int, int]  # by `threading.get_ident()`
    inner_tids: Mapping[int, int]
    forked_from: int | None
    sites_of: Callable[[Frame], LockSites | None]
    stack_pointer: Callable[[int], int | None] = lambda _: None  # of a thread, by its id
    _searches_left: int = 16
    adopted: set[int] = field(default_factory=set)  # of no known type, and seen to act as locks

    def wanted(self, frames: Sequence[LiveFrame], syscall: Syscall) -> Lock | None:
        innermost, futex = frames[-1], syscall.argument or 0
        if innermost.frame.file == _IMPORTLIB and bare_name(innermost.frame) == "acquire":
            return self._import_lock(innermost.variables["self"])
        if len(frames) > 1 and _SEMAPHORE_WAIT.matches(frames[-2].frame):
            return self.named(frames, frames[-2].variables.get("self"))
        if _SIGNAL_WAIT.matches(innermost.frame):
            return None
        # Since 3.13 a thread sleeps on a semaphore of its own, just after the lock's address.
        awaited = {futex, *self.python.memory.words_or_none(futex - 8, 1)}
        for candidate in (*innermost.stack, *innermost.variables.values()):
            if (found := self._find(candidate)) and found.futex in awaited:
                lock = Lock(found.key, found.kind, self._name(frames, found))
                lock.is_inherited = self._parent_has(
                    found.address + 8, 16 if found.futex == futex else 8
                )
                return self._with_owner(lock, found)
        return self._mutex(syscall)

    def of_extension(self, thread: Thread, syscall: Syscall) -> Lock | None:
        """Return the lock of an extension module's for which a thread waits, if it has an owner.

        No Python frame refers to it, but the thread's native stack does. Such an object points to
        what the thread sleeps on, and keeps the id of its owner beside that.
        """
        words, futex = self.python.memory.words_or_none, syscall.argument
        if not self._searches_left or known.EXECUTOR_THREAD.matches(thread.frames[-1]):
            return None
        self._searches_left -= 1
        pointer = self.stack_pointer(thread.tid)
        nearby = dict.fromkeys(words(pointer, _STACK_WORDS) if pointer else ())
        for address in filter(looks_like_pointer, nearby):
            fields = words(address, _LOCK_WORDS)
            if futex not in fields[2:] or not (kind := self.python.kind_of(address)):
                continue
            at, size = fields.index(futex, 2), self.python.size_of(address) // 8
            beside = fields[max(2, at - 2) : min(at + 3, size)] if kind.isprintable() else ()
            if len(owners := self.tids.keys() & beside) == 1:
                return Lock(hex(address), f"native {kind}", owner=self.tids[owners.pop()])
        return None

    def named(self, frames: Sequence[LiveFrame], address: int | None) -> Lock | None:
        found = self._find(address)
        return Lock(found.key, found.kind, self._name(frames, found)) if found else None

    def held(self, frames: Sequence[LiveFrame], wanted: Lock | None) -> list[Hold]:
        holds: list[Hold] = []
        for index, live in enumerate(frames):
            with contextlib.suppress(Unreadable):
                if any(wait.matches(live.frame) for wait in _CONDITION_WAITS):  # gives up its lock
                    released = self._find(live.variables.get("self"))
                    holds = [hold for hold in holds if not released or hold.key != released.key]
                elif _is_interrupted_entry(frames, index):
                    if found := self._find(live.variables.get("self")):
                        holds.append(Hold(found.key, index, live.frame.line, is_inferred=True))
                else:
                    holds += self._held_in(live, index, wanted)
                    holds += self._held_by_stacks(live, index)
        return holds

    def _held_in(self, live: LiveFrame, index: int, wanted: Lock | None) -> Iterator[Hold]:
        if live.frame.file == _IMPORTLIB:
            if bare_name(live.frame) == "_find_and_load" and "name" in live.variables:
                key = f"import {self.python.string(live.variables['name'])}"
                if wanted is None or wanted.key != key:
                    yield Hold(key, index, live.frame.line)
            return
        # A framework's files take seconds to parse on a busy host, and seldom hold a lock.
        if _is_framework(live.frame) and not any(map(self._find, live.stack)):
            return
        if (sites := self.sites_of(live.frame)) is None:
            return
        # Of `with a, b:`, all but the last may be held while the line still runs.
        statements = [
            *sites.entered,
            *(sites.entering if sites.is_one_line else sites.entering[:-1]),
        ]
        for position, (expression, manager) in enumerate(
            zip(statements, self._managers(live), strict=False)
        ):
            if found := self._find(manager):
                if position >= len(sites.entered) and wanted and found.key == wanted.key:
                    break
                yield Hold(found.key, index, expression.lineno)
            elif position < len(sites.entered):
                for key in self._locks_inside(manager):
                    yield Hold(key, index, expression.lineno, is_inferred=True)
        for expression in sites.acquired:
            if found := self._find(live.evaluate(expression)):
                yield Hold(found.key, index, expression.lineno, is_inferred=True)

    def _held_by_stacks(self, live: LiveFrame, index: int) -> Iterator[Hold]:
        """Yield the holds in generators that an ExitStack entered, like FastAPI's dependencies."""
        python, coroutines = self.python, Coroutines(self.python)
        is_opener = not _EXIT_STACKS.isdisjoint(live.code.names)
        stacks = [
            v for v in live.variables.values() if is_opener and python.type_name(v) in _EXIT_STACKS
        ]
        queued = filter(None, (python.follow(stack, "_exit_callbacks") for stack in stacks))
        exits = (python.elements(pair)[-1] for queue in queued for pair in python.contents(queue))
        managers = [
            python.memory.word(method + 24)
            for method in exits
            if python.type_name(method) == "method"
        ]
        for manager in managers:
            generator = python.follow(manager, "gen")
            for inner in map(coroutines.live, coroutines.chain(generator or 0)[:1]):
                managers += (
                    v
                    for v in inner.variables.values()
                    if python.type_name(v) == "_GeneratorContextManager"
                )
                for hold in self._held_in(inner, index, None):
                    yield Hold(hold.key, index, hold.line, inner.frame.file, hold.is_inferred)

    def _managers(self, live: LiveFrame) -> Iterator[int]:
        """Yield the frame's context managers, outermost first. Stale ones may follow them."""
        for slot, following in zip(live.stack, [*live.stack[1:], 0], strict=False):
            kind = self.python.type_name(slot)
            if kind in _BOUND:
                yield self.python.memory.word(slot + 24)
            elif self.python.layout.has_unbound_exits and kind.endswith(_UNBOUND):
                yield following

    def _locks_inside(self, manager: int) -> set[str]:
        """Return the key of the lock that a context manager or its generator has, if just one.

        A manager of the user's probably holds that lock.
        """
        with contextlib.suppress(Unreadable):
            attributes = self.python.attributes(manager)
            inside = list(attributes.values())
            if generator := attributes.get("gen"):  # of contextlib.contextmanager
                inside = generator_slots(self.python, generator)
            keys = {found.key for value in inside if (found := self._find(value))}
            return keys if len(keys) == 1 else set()
        return set()

    def _find(self, address: int | None, depth: int = 3) -> _Found | None:
        """The lock that an object is, wraps, or is a method of."""
        if not address or not depth:
            return None
        with contextlib.suppress(Unreadable):
            kind, word = self.python.type_name(address), self.python.memory.word
            if kind in _KINDS:
                inner = word(address + 16)
                futex = inner if looks_like_pointer(inner) else address + 16
                key = self._shared_key(futex) if "SemLock" in kind else None
                return _Found(address, _KINDS[kind], key or hex(address), futex)
            if address in self.adopted:
                return _Found(address, "lock", hex(address), 0)
            if kind in _BOUND:
                return self._find(word(address + 24), depth - 1)
            attributes = self.python.attributes(address) if kind != "module" else {}
            if kind in _SEMAPHORES and "_value" in attributes:
                return _Found(address, "Semaphore", hex(address), 0)
            if kind == "Lock" and "_waiters" in attributes:
                return _Found(address, "asyncio Lock", hex(address), 0)
            if "acquire" in attributes or "_semlock" in attributes or kind.endswith("Handler"):
                return self._find(
                    next((attributes[n] for n in _WRAPPED_AS if n in attributes), 0), depth - 1
                )
        return None

    def _shared_key(self, address: int) -> str | None:
        """Return a key that names a semaphore by its file, as its address differs by process."""
        file = self.python.memory.file_at(address)
        return f"shared {file}" if file else None

    def _name(self, frames: Sequence[LiveFrame], found: _Found) -> str:
        """Return the lock's name in the user's innermost line, or else "logging" or ""."""
        own = {id(frame) for frame in known.user_frames([live.frame for live in frames])}
        for live in [live for live in frames if id(live.frame) in own][-1:]:
            sites = self.sites_of(live.frame) or LockSites()
            for expression in (*sites.entering, *sites.acquiring):
                if self._find(live.evaluate(expression)) == found:
                    return ast.unparse(expression)[:40]
        return "logging" if "/logging/" in frames[-1].frame.file else ""

    def _with_owner(self, lock: Lock, found: _Found) -> Lock:
        if found.kind == "RLock" and (ident := self.python.memory.word(found.address + 24)):
            lock.owner = self.tids.get(ident)
            lock.has_owner_ended = lock.owner is None
        elif found.kind == "multiprocessing lock":
            (most,) = struct.unpack("=i", self.python.memory.read(found.address + 36, 4))
            lock.kind = lock.kind if most == 1 else "multiprocessing semaphore"
        return lock

    def _import_lock(self, address: int) -> Lock:
        attributes = self.python.attributes(address)
        name = self.python.string(attributes["name"]) or ""
        lock = Lock(
            f"import {name}", "import lock", name, is_inherited=self._parent_has(address + 8, 8)
        )
        if ident := self.python.integer(attributes["owner"]):
            lock.owner = self.tids.get(ident)
            lock.has_owner_ended = lock.owner is None
        return lock

    def _mutex(self, syscall: Syscall) -> Lock | None:
        """Return the contended glibc mutex on which a thread sleeps, with its owner, or None.

        The mutex begins with (state, count, owner's id, users).
        """
        if not syscall.is_mutex_wait or syscall.argument is None:
            return None
        state, _, owner, users = struct.unpack(
            "=iIiI", self.python.memory.read(syscall.argument, 16)
        )
        is_contended = state == _CONTENDED_MUTEX or state & _OWNER_BITS == owner
        if not is_contended or not 0 < owner < 1 << 22 or not 0 < users < 1 << 16:
            return None
        tid = self.inner_tids.get(owner)
        if tid is None and not syscall.is_private and self.python.memory.file_at(syscall.argument):
            # Another process may have it. In a container, that one's id means nothing here.
            is_plain = all(inner == outer for inner, outer in self.inner_tids.items())
            return Lock(f"shared {owner}", "native mutex", owner=owner) if is_plain else None
        lock = Lock(hex(syscall.argument), "native mutex", owner=tid, has_owner_ended=tid is None)
        lock.is_inherited = self.forked_from is not None and owner < min(self.inner_tids)
        return lock

    def _parent_has(self, address: int, size: int) -> bool:
        """Whether the object was there before the fork: the parent has it in the same place."""
        if self.forked_from is None:
            return False
        with contextlib.suppress(OSError, Unreadable), ProcessMemory(self.forked_from) as parent:
            return parent.read(address, size) == self.python.memory.read(address, size)
        return False


def _is_framework(frame: Frame) -> bool:
    return known.is_framework(frame) and frame.file.endswith(".py")  # not an entry script


def _is_interrupted_entry(frames: Sequence[LiveFrame], index: int) -> bool:
    """Return whether a signal handler or finalizer interrupted this `__enter__` or `__exit__`."""
    if bare_name(frames[index].frame) not in ("__enter__", "__exit__"):
        return False
    library = known.blocking_frames([live.frame for live in frames])
    return index < len(frames) - len(library) - 1
