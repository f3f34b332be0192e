"""Where a suspended greenlet stands, and in which thread. greenlet 2 and 3."""

from __future__ import annotations

import contextlib
from typing import NamedTuple

from hangscope.memory.coroutines import Coroutines, Place
from hangscope.memory.objects import Interpreter
from hangscope.memory.reader import Unreadable

_IMPLEMENTATION, _STATE_WORDS = 32, 20
_STACK_BEFORE_FRAME = 6  # words, in its implementation
_TP_BASE = 256


class Suspended(NamedTuple):
    places: list[Place]  # outermost first
    stack: int  # an address in the native stack of its thread


class Greenlets:
    def __init__(self, python: Interpreter) -> None:
        self._python = python
        self._frame_at: int | None = None
        self.base = python.module("greenlet._greenlet").get("greenlet")
        # Before version 2, the object itself had all the fields.
        self.is_readable = not self.base or python.memory.word(self.base + 32) < 64

    def is_type(self, kind: int) -> bool:
        """Return whether `kind` is the type of greenlets, or derives from it."""
        with contextlib.suppress(Unreadable):
            for _ in range(16 if self.base else 0):
                if kind == self.base:
                    return True
                kind = self._python.memory.word(kind + _TP_BASE)
        return False

    def read(self, greenlet: int, coroutines: Coroutines) -> Suspended | None:
        """Return where a greenlet stands, or None if it runs, has ended or has not begun."""
        python = self._python
        words = python.memory.words(python.memory.word(greenlet + _IMPLEMENTATION), _STATE_WORDS)
        known = [self._frame_at] if self._frame_at else range(_STACK_BEFORE_FRAME, _STATE_WORDS)
        for at in known if self.is_readable else ():
            if python.kind_of(words[at]) == "frame":
                self._frame_at = at
                return Suspended(coroutines.callers(words[at]), words[at - _STACK_BEFORE_FRAME])
        return None
