"""Reading a stalled rank's variables, and the tests in its source that depend on them."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache

from msgspec.structs import replace

from hangscope import frames as known
from hangscope.collectors.redact import Redactor, is_secret_name
from hangscope.memory.frames import LiveFrame, live_frames, outer_frames, thread_states
from hangscope.memory.objects import Interpreter
from hangscope.memory.reader import UNEXPECTED
from hangscope.memory.values import PLAIN_WORDS, ValueReader
from hangscope.model.capture import Frame, Thread
from hangscope.model.variables import Guard, Operand, Scope, Variables
from hangscope.patterns import bare_name
from hangscope.plugins.torch.read_modules import read_model

_MOST_THREADS, _MOST_FRAMES, _MOST_STACKS = 3, 40, 48


class VariableReader:
    """Reads the variables of some ranks of one host.

    All `plan` first, so that each then looks for what the code of any of them tests.
    """

    def __init__(self, redactor: Redactor) -> None:
        self._redactor, self._is_harmless = redactor, cache(self._holds_no_secret)
        self._wanted: set[str] = set()
        self._files: set[str] = set()  # that are parsed
        self._guards: dict[tuple[str, int], list[Guard]] = {}

    def _holds_no_secret(self, word: str) -> bool:
        mask = self._redactor.path if PLAIN_WORDS.fullmatch(word) else self._redactor.text
        return not is_secret_name(word) and mask(word) == word

    def plan(
        self,
        threads: Iterable[Thread],
        issued_from: Mapping[int, list[Frame]],
        guards_at: Callable[[Frame, list[str]], list[Guard]],
        until: float,
    ) -> Variables:
        """Find the guards of the lines at which a rank stands, and from which it made calls.

        `until` is a time of this thread's CPU clock, after which only the user's files are parsed.
        """
        path, variables = self._redactor.path, Variables()
        stacks = dict(list(issued_from.items())[-_MOST_STACKS:])
        for key, stack in stacks.items():
            own = known.program_frames(stack)
            variables.stacks[key] = [(path(f.file), f.line, f.function) for f in own]
        live = [t.frames for t in threads if known.program_frames(t.frames)][:_MOST_THREADS]
        for stack in (*live, *reversed(stacks.values())):
            names = list(map(bare_name, stack))
            for frame in known.program_frames(stack)[::-1][:_MOST_FRAMES]:
                is_due = time.thread_time() < until or known.has_own_code([frame])
                if frame.position not in self._guards and (is_due or frame.file in self._files):
                    guards = guards_at(frame, names[stack.index(frame) + 1 :])
                    self._guards[frame.position] = list(map(self._masked, guards))
                    self._files.add(frame.file)
                if own_guards := self._guards.get(frame.position):
                    variables.guards.setdefault(path(frame.file), {})[frame.line] = own_guards
        return variables

    def _masked(self, guard: Guard) -> Guard:
        operands = [operand for operand in guard.operands if self._is_plain(operand)]
        self._wanted.update(_word(step) for operand in operands for step in operand.steps)
        return replace(guard, text=self._redactor.source(guard.text), operands=operands)

    def _is_plain(self, operand: Operand) -> bool:
        keys = (_word(step) for step in operand.steps if step.startswith("["))
        is_whole = "".join(operand.steps) == operand.path and all(map(PLAIN_WORDS.fullmatch, keys))
        return is_whole and all(self._is_harmless(_word(step)) for step in operand.steps)

    def read(
        self,
        variables: Variables,
        python: Interpreter,
        threads: Mapping[int, Thread],
        seconds: float,
    ) -> None:
        """Add the values that the threads' frames lead to. `threads` are by their ident."""
        stacks = [
            live_frames(python, state, threads[ident].frames)
            or outer_frames(python, state, threads[ident].frames)
            for ident, state in reversed(thread_states(python, list(threads)).items())
        ]
        stacks = [s for s in stacks if known.program_frames([live.frame for live in s])]
        frames = [live for stack in stacks[:_MOST_THREADS] for live in _own(stack)]
        calls = {name for live in frames for name in live.code.names}
        reader = ValueReader(python, self._wanted | calls, self._is_harmless)
        for file, line, names, at in self._scopes(python, frames):
            variables.scopes.append(Scope(self._redactor.path(file), line, reader.add(names), at))
        reader.follow(seconds)
        variables.values = reader.values
        with contextlib.suppress(*UNEXPECTED):
            module, without = read_model(python, stacks[0]) if stacks else ("", [])
            variables.module = module if self._is_name(module) else ""
            variables.without_gradient = list(filter(self._is_name, without))[:_MOST_STACKS]

    def _is_name(self, dotted: str) -> bool:
        return all(map(PLAIN_WORDS.fullmatch, dotted.split("."))) and (
            self._redactor.path(dotted) == dotted
        )

    def _scopes(
        self, python: Interpreter, frames: Sequence[LiveFrame]
    ) -> Iterator[tuple[str, int, dict[str, int], int]]:
        """Yield the globals of each file that has guards, and then the variables of each frame."""
        namespaces: dict[str, dict[str, int]] = {}
        with contextlib.suppress(*UNEXPECTED):
            namespaces |= {live.frame.file: live.globals for live in frames}
            for file in sorted(self._files - namespaces.keys()):
                namespaces[file] = _globals_of(python, file)
        for file, names in namespaces.items():
            is_own = known.has_own_code([Frame(file, 0, "")])
            kept = {n: value for n, value in names.items() if is_own or n in self._wanted}
            yield file, 0, {n: v for n, v in kept.items() if self._is_state(python, n, v)}, 0
        for live in frames:
            with contextlib.suppress(*UNEXPECTED):
                yield live.frame.file, live.code.first_line, live.variables, live.frame.line

    def _is_state(self, python: Interpreter, name: str, value: int) -> bool:
        """Whether a global may differ between ranks. A module counts only if a guard reads it."""
        kind = python.kind_of(value)
        return "function" not in kind and (kind != "module" or name in self._wanted)


def _own(stack: Sequence[LiveFrame]) -> list[LiveFrame]:
    kept = set(map(id, known.program_frames([live.frame for live in stack])[-_MOST_FRAMES:]))
    return [live for live in stack if id(live.frame) in kept]


def _globals_of(python: Interpreter, file: str) -> dict[str, int]:
    """Return the globals of the module that was imported from a file, if there is one."""
    parts = file.removesuffix(".py").removesuffix("/__init__").split("/")
    for name in ("__main__", *(".".join(parts[-count:]) for count in range(1, len(parts) + 1))):
        names = python.module(name)
        if "__file__" in names and python.string(names["__file__"]) == file:
            return names
    return {}


def _word(step: str) -> str:
    return step.strip(".[]'\"")
