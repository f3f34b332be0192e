"""What is kept of the variables of a stalled rank, to compare them with those of other ranks.

There is no string's content here, and no array's: only numbers, sizes, types and plain words.
"""

from __future__ import annotations

import re
from typing import Literal

from msgspec import Struct

# A flag is None, a boolean or a member of an enum. A size is a length or a shape.
ValueKind = Literal["flag", "size", "integer", "float", "string", "object"]
# A jump, such as `return`, stands for the `if` that leads to it. One that is passed lies before
# the line, and only decides what else has run.
GuardKind = Literal[
    "if", "passed", "for", "while", "return", "continue", "break", "raise", "try", "argument"
]
_STEP = re.compile(r"\[[^]]*]|\.?\w+")


class Value(Struct, array_like=True, gc=False):
    kind: ValueKind
    text: str  # such as `True`, `3 items`, `shape [4, 8]` or `a Trainer`
    # Indices of other values, by the step that leads there: `.name`, `['key']` or `[0]`.
    parts: dict[str, int] = {}


class Operand(Struct, array_like=True, frozen=True, gc=False):
    """A variable, attribute or item on which a guard depends."""

    path: str  # such as `self.batch['labels']`
    distance: int = 0  # the assignments and calls that lie between it and the guard
    is_counter: bool = False  # a loop binds it anew in each turn
    is_parameter: bool = False  # it starts from one of its function's

    @property
    def steps(self) -> list[str]:
        return _STEP.findall(self.path)


class Guard(Struct, omit_defaults=True, gc=False):
    """A test, loop or argument list that decides whether a line runs, how often, or with what."""

    kind: GuardKind
    line: int
    text: str  # that line
    start: int  # the lines that it governs
    end: int
    scope: int  # the first line of its function, or 0 at the top level
    operands: list[Operand] = []
    tests_rank: bool = False  # as `process_index() == 0` does


class Scope(Struct, array_like=True, gc=False):
    """The variables of one live frame, or with a `line` of 0 the globals of a file."""

    file: str
    line: int  # the first of its function
    names: dict[str, int]
    at: int = 0  # the line at which the frame stands


class Variables(Struct, omit_defaults=True, gc=False):
    values: list[Value] = []
    scopes: list[Scope] = []  # outermost first
    guards: dict[str, dict[int, list[Guard]]] = {}  # by the file and line that they govern
    # The file, line and function of each frame that led to an operation, by the operation's `path`.
    stacks: dict[int, list[tuple[str, int, str]]] = {}
    module: str = ""  # the part of its model in which it stands
    without_gradient: list[str] = []  # the parameters that have none, while others have

    def __post_init__(self) -> None:
        tables = (*(v.parts for v in self.values), *(scope.names for scope in self.scopes))
        if any(not 0 <= index < len(self.values) for own in tables for index in own.values()):
            raise ValueError("a variable points to a value that is not there")
