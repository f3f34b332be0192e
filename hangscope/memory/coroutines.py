"""The frames that no thread runs: a suspended coroutine's or greenlet's, and a traceback's."""

from __future__ import annotations

from typing import NamedTuple

from hangscope.memory.frames import UNTAGGED, Code, LiveFrame
from hangscope.memory.layouts import StackTop
from hangscope.memory.objects import Interpreter
from hangscope.memory.reader import Unreadable, looks_like_pointer
from hangscope.model.capture import Frame

_FRAMED = {"coroutine", "generator", "async_generator"}
_WRAPPERS = {
    "async_generator_asend",
    "async_generator_athrow",
    "coroutine_wrapper",
    "anext_awaitable",
}
_COMPILED = (".coroutine", ".generator", "coroutine_wrapper")  # by Cython; they have no frame
_DEEPEST, _MOST_CALLS, _LARGEST_FRAME = 128, 1000, 1 << 16


class Place(NamedTuple):
    frame: int
    code: int
    instruction: int  # in bytes


class Coroutines:
    """Reads an interpreter's suspended coroutines and tracebacks. Methods raise Unreadable."""

    def __init__(self, python: Interpreter) -> None:
        self._python, self._layout = python, python.layout
        self._frames: dict[tuple[int, int], Frame] = {}
        self._code_size = 0

    def has_ended(self, coroutine: int) -> bool:
        memory, offset = self._python.memory, self._layout.generator_frame
        if self._python.type_name(coroutine) not in _FRAMED:
            return False
        if offset is None:
            return not memory.word(coroutine + 16)
        return self._state(coroutine + offset) >= self._layout.finished_generator

    def is_suspended(self, coroutine: int) -> bool:
        """Return whether it has begun, and neither runs nor has ended."""
        layout, word = self._layout, self._python.memory.word
        if layout.generator_frame:
            return self._state(coroutine + layout.generator_frame) in layout.suspended_generator
        if not (frame := word(coroutine + 16)):
            return False
        return not (word(frame + layout.instruction) & 1 << 31 or word(frame + layout.previous))

    def _state(self, frame: int) -> int:
        return int.from_bytes(self._python.memory.read(frame - 5, 1), signed=True)

    def chain(self, awaitable: int) -> list[Place]:
        """Return where an awaitable and all that it awaits are suspended, outermost first."""
        python, places, offset = self._python, [], self._layout.generator_frame
        for _ in range(_DEEPEST):
            if (kind := python.kind_of(awaitable)) in _FRAMED:
                frame = awaitable + offset if offset else python.memory.word(awaitable + 16)
                place, awaitable = self._suspended(frame)
                places.append(place)
            elif kind in _WRAPPERS:
                awaitable = python.memory.word(awaitable + 16)
            elif kind.endswith(_COMPILED):
                awaitable = next(
                    filter(self._is_awaitable, python.memory.words(awaitable + 16, 10)), 0
                )
            else:
                break
        return places

    def callers(self, frame: int) -> list[Place]:
        """Return the places of a frame object and of its callers, outermost first."""
        python, layout, places = self._python, self._layout, list[Place]()
        frame = python.memory.word(frame + 24) if layout.generator_frame else frame
        while looks_like_pointer(frame) and len(places) < _MOST_CALLS:
            if python.kind_of(python.memory.word(frame + layout.code) & UNTAGGED) != "code":
                break
            places.append(self._suspended(frame)[0])
            frame = python.memory.word(frame + layout.previous)
        return places[::-1]

    def traceback(self, exception: int) -> list[Place]:
        python, layout = self._python, self._layout
        places: list[Place] = []
        fields = python.memory.words(exception + 32, 2)
        entry = next((field for field in fields if python.kind_of(field) == "traceback"), 0)
        while entry and len(places) < _DEEPEST:
            entry, frame, position = python.memory.words(entry + 16, 3)
            frame = python.memory.word(frame + 24) if layout.generator_frame else frame
            code = python.memory.word(frame + layout.code) & UNTAGGED
            places.append(Place(frame, code, position & 0xFFFFFFFF))
        return places

    def frame(self, place: Place) -> Frame:
        """Return the Frame for a place. All coroutines at that instruction share the object."""
        if (key := (place.code, place.instruction)) not in self._frames:
            if self._python.type_name(place.code) != "code":
                raise Unreadable
            self._frames[key] = Code(self._python, self._layout, place.code).frame_at(key[1])
        return self._frames[key]

    def live(self, place: Place) -> LiveFrame:
        shared = self.frame(place)
        frame = Frame(shared.file, shared.line, shared.function)
        return LiveFrame(self._python, self._layout, place.frame, frame)

    def _is_awaitable(self, value: int) -> bool:
        kind = self._python.kind_of(value)
        return kind in _FRAMED or kind in _WRAPPERS or kind.endswith(_COMPILED)

    def _suspended(self, frame: int) -> tuple[Place, int]:
        """Return where a frame is suspended, and the object on top of its evaluation stack."""
        memory, layout = self._python.memory, self._layout
        head = memory.words(frame, max(layout.instruction, layout.stack_top) // 8 + 1)
        code, position = head[layout.code // 8] & UNTAGGED, head[layout.instruction // 8]
        if layout.instruction_size:
            position = (position & 0x7FFFFFFF) * layout.instruction_size
        else:
            self._code_size = self._code_size or self._python.size_of(code)
            position -= code + self._code_size
        top = head[layout.stack_top // 8]
        if layout.stack_top_form is not StackTop.POINTER:
            is_depth = layout.stack_top_form is StackTop.DEPTH
            top = (head[8] if is_depth else frame + layout.variables) + 8 * (top & 0xFFFFFFFF)
        slots = memory.words(top - 16, 2) if 0 < top - frame < _LARGEST_FRAME else ()
        pointers = [slot & UNTAGGED for slot in slots if looks_like_pointer(slot & UNTAGGED)]
        return Place(frame, code, max(position, 0)), pointers[-1] if pointers else 0
