"""What a stack shows. Ranks mostly share their stacks, so each is worked out once for all."""

from __future__ import annotations

import re
from collections.abc import Hashable, Sequence
from functools import cache, cached_property

from hangscope import frames as known
from hangscope.analyzers import torch_facts as torch
from hangscope.model import Frame, NativeFrame
from hangscope.patterns import FramePattern


def place(frame: Frame) -> tuple[str, str, int]:
    """Hosts may hold the same code under different folders."""
    return frame.file.rpartition("/")[2], frame.function, frame.line


class PythonStack:
    def __init__(self, frames: Sequence[Frame]) -> None:
        self._frames = frames
        self._found: dict[Hashable, bool] = {}

    @cached_property
    def own(self) -> list[Frame]:
        return known.user_frames(self._frames)

    @cached_property
    def library(self) -> Sequence[Frame]:
        """The call under the user's innermost line."""
        return known.blocking_frames(self._frames)

    @cached_property
    def is_spawned_by_framework(self) -> bool:
        return known.is_spawned_by_framework(self._frames)

    @cached_property
    def distributed_calls(self) -> list[Frame]:
        return [f for f in self.library if known.C10D.matches(f) and f.function in torch.OPERATIONS]

    @cached_property
    def is_in_backward(self) -> bool:
        return any(pattern.find(self._frames[-1:]) for pattern in torch.BACKWARD)

    @cached_property
    def ddp_call(self) -> tuple[str, str | None] | None:
        return next((call for at, call in torch.DDP_CALLS if at.find(self._frames[-1:])), None)

    @cached_property
    def path(self) -> tuple[Hashable, ...]:
        return tuple(map(place, self.own))

    def has(self, pattern: FramePattern) -> bool:
        """Anywhere, and not only under the user's innermost line."""
        if pattern not in self._found:
            self._found[pattern] = pattern.find(self._frames) is not None
        return self._found[pattern]

    def is_in(self, patterns: tuple[FramePattern, ...]) -> bool:
        if patterns not in self._found:
            self._found[patterns] = any(pattern.find(self.library) for pattern in patterns)
        return self._found[patterns]


class NativeStack:
    def __init__(self, frames: Sequence[NativeFrame]) -> None:
        self._frames = frames
        self._found: dict[re.Pattern[str], bool] = {}

    def has(self, symbol: re.Pattern[str]) -> bool:
        if symbol not in self._found:
            self._found[symbol] = any(_matches(symbol, frame.symbol) for frame in self._frames)
        return self._found[symbol]

    @cached_property
    def operation(self) -> str | None:
        return next(filter(None, (_operation_of(frame.symbol) for frame in self._frames)), None)


@cache
def _matches(pattern: re.Pattern[str], symbol: str) -> bool:
    return pattern.match(symbol) is not None


@cache
def _operation_of(symbol: str) -> str | None:
    return next((name for pattern, name in torch.NATIVE_OPERATIONS if pattern.match(symbol)), None)
