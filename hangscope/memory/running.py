"""Reading a running thread's stack: cheap enough for fifty times a second, but sometimes wrong."""

from __future__ import annotations

from hangscope.memory.frames import UNTAGGED, Code, innermost
from hangscope.memory.objects import Interpreter
from hangscope.memory.reader import Unreadable
from hangscope.model.capture import Frame

_DEEPEST = 400
_GENERATIONS, _TO_FLAG = 9, 22  # in words: the collector's three lists; from them to `collecting`


class StackSampler:
    """Reads the stack of one thread again and again. Methods raise Unreadable."""

    def __init__(self, python: Interpreter, state: int) -> None:
        self._python, self._state = python, state
        self._frames: dict[tuple[int, int], Frame | None] = {}
        self._collecting = _collecting_flag(python)

    def stack(self) -> list[Frame]:
        """Return the stack, outermost first. One instruction always gives the same Frame object."""
        memory, layout, found = self._python.memory, self._python.layout, list[Frame | None]()
        code, previous, instruction = (
            at // 8 for at in (layout.code, layout.previous, layout.instruction)
        )
        address, size = innermost(self._python, layout, self._state), max(previous, instruction) + 1
        while address and len(found) < _DEEPEST:
            head = memory.words(address, size)
            if (place := (head[code] & UNTAGGED, head[instruction])) not in self._frames:
                self._frames[place] = self._frame(*place)
            found.append(self._frames[place])
            address = head[previous]
        return [frame for frame in reversed(found) if frame]

    def _frame(self, code: int, position: int) -> Frame | None:
        python = self._python
        if python.kind_of(code) != "code":  # the interpreter's own
            return None
        if size := python.layout.instruction_size:
            position = (position & 0x7FFFFFFF) * size
        else:
            position -= code + python.size_of(code)
        return Code(python, python.layout, code).frame_at(max(position, 0))

    @property
    def is_collecting_garbage(self) -> bool:
        return (
            bool(self._collecting) and self._python.memory.read(self._collecting, 4) == b"\1\0\0\0"
        )


def _collecting_flag(python: Interpreter) -> int:
    """Return the address of the garbage collector's `collecting` flag, or 0 if it is not found.

    Up to Python 3.13 it can be found because a pointer to the first generation follows the third.
    """
    if python.minor > 13:
        return 0
    try:
        start = python.memory.word(python.first_thread_state() + 16)
        words = python.memory.words(start, 1200)
    except Unreadable:
        return 0
    lists = (i for i, word in enumerate(words[_GENERATIONS:]) if word == start + 8 * i)
    first = next(
        (i for i in lists if all(words[i + n] & 0xFFFFFFFF < 1 << 30 for n in (2, 5, 8))), 0
    )
    return first and start + 8 * (first + _TO_FLAG)
