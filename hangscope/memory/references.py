"""Walking from some objects to those that they refer to, the nearest first."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from hangscope.memory.objects import Interpreter
from hangscope.memory.reader import UNEXPECTED

# These hold nothing, or lead to everything.
_ENDS = {
    *("", "NoneType", "bool", "bytes", "float", "int", "str", "code", "frame", "traceback"),
    *("module", "function", "builtin_function_or_method", "Logger", "RootLogger"),
}
_MOST_ITEMS, _FEW_ITEMS = 64, 8  # of one container


class Reference(NamedTuple):
    address: int
    kind: str
    attributes: dict[str, int]
    items: list[int]  # what it refers to besides those
    start: str  # the name of the object from which it was reached
    name: str  # the last attribute on the way, with its owner's class, or else `start`
    depth: int


def references(
    python: Interpreter,
    starts: Iterable[tuple[str, int]],
    *,
    deepest: int,
    most: int,
    avoiding: Collection[int] = (),
) -> Iterator[Reference]:
    """Yield up to `most` of the objects that `starts` lead to, in up to `deepest` steps.

    The items of a large variable come last, so that a program's data cannot crowd out the rest.
    """
    waiting = deque((address, name, name, 0) for name, address in starts)
    later: deque[tuple[int, str, str, int]] = deque()
    seen = set(avoiding)
    while (waiting or later) and most > 0:
        address, start, name, depth = (waiting or later).popleft()
        if address in seen:
            continue
        seen.add(address)
        with contextlib.suppress(*UNEXPECTED):
            if (kind := python.kind_of(address)) in _ENDS or python.is_class(address):
                continue
            attributes, items = python.attributes(address), python.contents(address)
            items = python.members(address) if kind in ("set", "frozenset") else items
            yield Reference(address, kind, attributes, items, start, name, depth)
            most -= 1
            # An event loop leads to every task, and they to everything.
            if depth < deepest and not kind.endswith("Loop"):
                waiting += ((a, start, f"{kind}.{n}", depth + 1) for n, a in attributes.items())
                is_bulk = name == start and not attributes and len(items) > _FEW_ITEMS
                queue = later if is_bulk else waiting
                queue += ((item, start, name, depth + 1) for item in items[-_MOST_ITEMS:])
