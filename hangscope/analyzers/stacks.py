"""What a stack shows. Ranks mostly share their stacks, so each is worked out once for all."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Sequence
from functools import cache, cached_property
from typing import Any, Generic, TypeVar

from hangscope import frames as known
from hangscope.model.capture import Frame, NativeFrame
from hangscope.patterns import FramePattern

AnyFrame = TypeVar("AnyFrame")
Value = TypeVar("Value")


def place(frame: Frame) -> tuple[str, str, int]:
    """Return a frame's file name, function and line. The folder may differ between hosts."""
    return frame.file.rpartition("/")[2], frame.function, frame.line


class _Stack(Generic[AnyFrame]):
    def __init__(self, frames: Sequence[AnyFrame]) -> None:
        self.frames = frames
        self._found: dict[Hashable, Any] = {}

    def shows(self, work_out: Callable[[Sequence[AnyFrame]], Value]) -> Value:
        """Return `work_out(frames)`, computed once for this stack."""
        if work_out not in self._found:
            self._found[work_out] = work_out(self.frames)
        value: Value = self._found[work_out]
        return value


class PythonStack(_Stack[Frame]):
    @cached_property
    def own(self) -> list[Frame]:
        return known.user_frames(self.frames)

    @cached_property
    def library(self) -> Sequence[Frame]:
        """The frames of the library call that the user's innermost line made."""
        return known.blocking_frames(self.frames)

    @cached_property
    def is_spawned_by_framework(self) -> bool:
        return known.is_spawned_by_framework(self.frames)

    @cached_property
    def path(self) -> tuple[Hashable, ...]:
        return tuple(map(place, self.own))

    def has(self, pattern: FramePattern) -> bool:
        """Whether any frame matches, and not only those under the user's innermost line."""
        if pattern not in self._found:
            self._found[pattern] = pattern.find(self.frames) is not None
        return bool(self._found[pattern])

    def is_in(self, patterns: tuple[FramePattern, ...]) -> bool:
        if patterns not in self._found:
            self._found[patterns] = any(pattern.find(self.library) for pattern in patterns)
        return bool(self._found[patterns])


class NativeStack(_Stack[NativeFrame]):
    def has(self, symbol: re.Pattern[str]) -> bool:
        if symbol not in self._found:
            self._found[symbol] = any(_matches(symbol, frame.symbol) for frame in self.frames)
        return bool(self._found[symbol])


@cache
def _matches(pattern: re.Pattern[str], symbol: str) -> bool:
    return pattern.match(symbol) is not None
