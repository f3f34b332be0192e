"""Choosing what a capture keeps of a frame's variables: the few that rules need."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from typing import NamedTuple

from hangscope import frames as known
from hangscope.collectors.redact import Redactor, is_secret_name
from hangscope.collectors.spy_format import SpyFrame, SpyLocal
from hangscope.collectors.stores import LENGTH
from hangscope.memory.objects import Interpreter
from hangscope.memory.reader import UNEXPECTED, Unreadable
from hangscope.model.capture import Block, Frame, Group, Site
from hangscope.model.ranks import RankSet
from hangscope.plugins.jax.facts import ORBAX
from hangscope.plugins.torch.facts import C10D, SPAWNER
from hangscope.plugins.torch_xla.facts import XLA_LOADER, XLA_NEXT_BATCH, XLA_REPLICAS, XLA_SPAWNED

_LIBRARY_INTEGERS = [
    (C10D, {"src", "dst", "group_src", "group_dst", "tag", "rank", "world_size"}),
    (known.SPAWNED_RANK, {"i"}),
    (SPAWNER, {"nprocs"}),
    (XLA_REPLICAS, {"local_rank", "num_threads"}),
]
# Whom a join waits for: the attribute of `self` that says so, and the name to keep it under.
_JOINED = [
    (known.THREAD_JOIN, "_native_id", "tid"),
    (known.PROCESS_JOIN, "pid", "pid"),
    (known.SUBPROCESS_WAIT, "pid", "pid"),
]
_XLA_LOADERS = [XLA_NEXT_BATCH, XLA_LOADER]
_SMALL_INTEGER = re.compile(r"-?\d{1,9}")
_INTEGER = re.compile(r"-?\d+")
_FLOAT = re.compile(r"-?\d[\d.e+-]*")


@dataclass(eq=False)
class Fingerprint:
    """Holds the state of the user's variables, to be compared with that of the next sample.

    Two differ only if a variable that both have differs, since a call that has come or gone is a
    change of the stack and not of state.
    """

    values: dict[Hashable, Hashable]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Fingerprint) and all(
            other.values.get(key, value) == value for key, value in self.values.items()
        )

    def __hash__(self) -> int:
        return 0


class Reading(NamedTuple):
    """Only the stack is saved. Of the rest, a sample keeps whether it has changed."""

    stack: list[Frame]
    fingerprint: Hashable  # changes when this thread changes one of the user's variables
    integers: dict[Hashable, str]  # the integers among those, and the variables of library frames


@dataclass
class StackReader:
    """Turns the py-spy frames of one process into the model's."""

    interpreter: Interpreter | None
    groups: Mapping[int, Group]
    site_of: Callable[[Frame], Site | None]
    redactor: Redactor
    keep_all: bool
    is_in_while: Callable[[Frame], bool] = lambda _: False
    _globals: dict[str, dict[str, int]] = field(default_factory=dict, init=False)  # by file

    def read(self, spied: list[SpyFrame]) -> Reading:
        stack = [Frame(frame.filename, frame.line, frame.name) for frame in reversed(spied)]
        own = {id(frame) for frame in known.user_frames(stack)}
        state: dict[Hashable, Hashable] = {}
        integers: dict[Hashable, str] = {}
        looping = self._library_loop(stack)
        for index, (frame, raw) in enumerate(zip(stack, reversed(spied), strict=True)):
            variables = {variable.name: variable for variable in raw.locals or ()}
            values = {name: variable.repr or "" for name, variable in variables.items()}
            strings = ((n, v.strip('"')) for n, v in values.items() if v.startswith('"'))
            self.redactor.learn(s for s in strings if s[0] != "key" or not ORBAX.matches(frame))
            if self.keep_all:
                frame.locals = {n: self.redactor.local(n, value) for n, value in values.items()}
            if index and XLA_SPAWNED.matches(stack[index - 1]):
                first = next((value for name, value in values.items() if name != "self"), "")
                _keep_integers(frame, {"ordinal": first.lstrip("-")}, {"ordinal"})
            marks = {name: _mark(variable) for name, variable in variables.items()}
            with contextlib.suppress(Unreadable):
                if id(frame) in own:
                    marks |= self._read_own_variables(frame, variables, values)
                else:
                    self._keep_library_variables(frame, variables)
            for name, mark in marks.items():
                key = index, frame.function, name
                if id(frame) in own:
                    state[key] = mark
                    if _INTEGER.fullmatch(mark):
                        integers[key] = mark
                elif index >= looping:  # what goes on within a turn does not bring its end nearer
                    integers |= {key: mark} if index == looping and _INTEGER.fullmatch(mark) else {}
                elif not _is_float(mark):  # a library that waits keeps the time left in one
                    integers[key] = mark
        return Reading(stack, Fingerprint(state), integers)

    def _library_loop(self, stack: list[Frame]) -> int:
        """Return the index of the first frame under the user's that is in a library's `while`."""
        first = len(stack) - len(known.blocking_frames(stack))
        inner = enumerate(stack[first:], first) if known.has_own_code(stack) else ()
        loops = (i for i, frame in inner if known.is_third_party(frame) and self.is_in_while(frame))
        return next(loops, len(stack))

    def _read_own_variables(
        self, frame: Frame, variables: dict[str, SpyLocal], values: dict[str, str]
    ) -> dict[str, str]:
        """Keep the frame's loop counters, and return the marks of what else its code stores to."""
        site, python = self.site_of(frame), self.interpreter
        script = self._script if frame.function == "<module>" else {}
        for name, address in script.items():
            if python and (number := python.integer(address)) is not None:
                values[name] = str(number)
            elif python and is_secret_name(name):
                self.redactor.learn([(name, python.string(address) or "")])
        names = {name for block in site.blocks for name in _telling_names(block)} if site else ()
        _keep_integers(frame, values, {name for name in names if not is_secret_name(name)})
        if python is None:
            return {}
        if site is None or site.stale:
            # With no source to say who stores to a global, only a lone thread is known to.
            is_alone = bool(script) and _has_one_thread(python)
            return {name: values[name] for name in script if is_alone and name in values}
        if not site.stores:
            return {}
        scope = self._globals_of(python, frame.file) | {n: v.addr for n, v in variables.items()}
        return {path: mark for path in site.stores if (mark := _mark_of(python, scope, path))}

    @cached_property
    def _script(self) -> dict[str, int]:
        return self.interpreter.module("__main__") if self.interpreter else {}

    def _globals_of(self, python: Interpreter, file: str) -> dict[str, int]:
        """Find a module by its file. Code of no known module, such as a cell, is the script's."""
        if file not in self._globals:
            parts = file.removesuffix(".py").removesuffix("/__init__").split("/")
            names = [".".join(parts[-count:]) for count in range(1, len(parts))]
            modules = chain([self._script], map(python.module, names))
            own = (m for m in modules if "__file__" in m and python.string(m["__file__"]) == file)
            self._globals[file] = next(own, self._script)
        return self._globals[file]

    def _keep_library_variables(self, frame: Frame, variables: dict[str, SpyLocal]) -> None:
        for pattern, names in _LIBRARY_INTEGERS:
            if pattern.matches(frame):
                _keep_integers(frame, {n: v.repr or "" for n, v in variables.items()}, names)
        if C10D.matches(frame):
            if not variables and len(self.groups) > 1:
                frame.locals["group"] = ""  # read without locals, so it may be any
            self._keep_group(frame, variables)
        if "self" in variables and any(pattern.matches(frame) for pattern in _XLA_LOADERS):
            frame.locals["loader"] = hex(variables["self"].addr)
        for pattern, attribute, name in _JOINED:
            if pattern.matches(frame) and self.interpreter and "self" in variables:
                address = self.interpreter.attributes(variables["self"].addr).get(attribute)
                if address and (number := self.interpreter.integer(address)):
                    frame.locals[name] = str(number)

    def _keep_group(self, frame: Frame, variables: dict[str, SpyLocal]) -> None:
        if (group := variables.get("group")) and group.repr != "None":
            frame.locals["group"] = (
                self.groups[group.addr].name if group.addr in self.groups else ""
            )
        if (method := variables.get("init_method")) and (method.repr or "").startswith('"tcp://'):
            frame.locals["init_method"] = self.redactor.address((method.repr or "").strip('"'))
        if (ranks := variables.get("ranks")) and self.interpreter:
            members = map(self.interpreter.integer, self.interpreter.elements(ranks.addr))
            with contextlib.suppress(ValueError):
                frame.locals["ranks"] = str(RankSet(m for m in members if m is not None))


def _mark(variable: SpyLocal) -> str:
    """Return what changes when a variable is given another value.

    Another thread may fill a list while this one waits, so of such objects only identity counts.
    """
    text = variable.repr or ""
    return text if text.startswith('"') or _FLOAT.fullmatch(text) else f"@{variable.addr}"


def _is_float(mark: str) -> bool:
    return bool(_FLOAT.fullmatch(mark)) and not _INTEGER.fullmatch(mark)


def _mark_of(python: Interpreter, scope: Mapping[str, int], path: str) -> str | None:
    """Return the mark of what lies at a dotted path of attributes, keys and indexes."""
    root, *parts = path.split(".")
    with contextlib.suppress(*UNEXPECTED, IndexError):
        address = scope[root]
        if python.type_name(address) == "cell":
            address = python.memory.word(address + 16)
        for part in parts:
            if part == LENGTH:
                return str(python.length(address))
            if part.isdecimal():
                address = python.elements(address)[int(part)]
            else:
                address = (python.attributes(address) or python.names(address))[part]
        if (number := python.number(address)) is not None:
            return str(number)
        return f"@{address}" if (text := python.string(address)) is None else f'"{text}"'
    return None


def _has_one_thread(python: Interpreter) -> bool:
    started = python.module("threading").get("_active")
    return started is None or len(python.items(started)) <= 1


def _telling_names(block: Block) -> list[str]:
    """Those whose values say how far a loop has come, or whether it can end."""
    is_decidable = block.steps is not None or block.only_computes
    return [*block.counters, *([*block.tested, *(block.steps or ())] if is_decidable else ())]


def _keep_integers(frame: Frame, values: Mapping[str, str], names: set[str]) -> None:
    for name in sorted(names & values.keys()):
        if _SMALL_INTEGER.fullmatch(values[name]):
            frame.locals[name] = values[name]
