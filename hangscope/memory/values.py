"""Describing the objects that some variables lead to, without their strings or data."""

from __future__ import annotations

import contextlib
import heapq
import re
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping

from hangscope.memory.arrays import array_shape, tensor_shape
from hangscope.memory.objects import Interpreter
from hangscope.memory.reader import UNEXPECTED
from hangscope.model.variables import Value, ValueKind

_FEWEST_VALUES, _MOST_VALUES = 1500, 6000
_WORD = r"(?:(?:[A-Za-z][a-z]{0,19}(?:[A-Z][a-z]{2,19}){0,3}|[A-Z]{2,8})\d{0,3}|\d{1,3})"
PLAIN_WORDS = re.compile(rf"_?{_WORD}(?:[_./ -]{_WORD}){{0,7}}")
_MOST_ATTRIBUTES, _MOST_KEYS, _MOST_ITEMS = 400, 64, 4
_FARTHEST = 14
_LARGEST_NUMBER = 10**9  # beyond it lie addresses, times, hashes and ids
# These hold no state of the program's, or lead to everything. Filterer is logging's base class.
_ENDS = {
    *("function", "builtin_function_or_method", "method", "property", "code", "frame", "bytes"),
    *("traceback", "generator", "coroutine", "Filterer", "AbstractEventLoop", "_Environ"),
}
# A torch module keeps these in dicts of its own, and gives them out as attributes.
_MODULE_TABLES = ("_modules", "_parameters", "_buffers")


class ValueReader:
    """Reads objects in the order of their nearness to the variables that it is given.

    A step by a `wanted` name is short, so what the code tests is read before the limits are met.
    Only the names, keys and numbers for which `is_harmless` holds are kept.
    """

    def __init__(
        self, python: Interpreter, wanted: Collection[str], is_harmless: Callable[[str], bool]
    ) -> None:
        self.values: list[Value] = []
        self._python, self._wanted, self._is_harmless = python, wanted, is_harmless
        self._by_address: dict[int, int] = {}
        self._leaves: dict[tuple[ValueKind, str], int] = {}
        self._unopened: dict[int, int] = {}  # addresses, by index
        self._queue: list[tuple[int, int]] = []
        self._count = 0

    def add(self, variables: Mapping[str, int]) -> dict[str, int]:
        """Describe these variables, and return the index of each one's value."""
        return self._parts(((name, name, address) for name, address in variables.items()), 0)

    def follow(self, seconds: float) -> None:
        """Describe what they lead to, for about so many seconds of CPU time."""
        until = time.thread_time() + seconds
        while self._queue and self._count < _MOST_VALUES:
            if self._count > _FEWEST_VALUES and time.thread_time() > until:
                return
            distance, index = heapq.heappop(self._queue)
            if address := self._unopened.pop(index, 0):
                with contextlib.suppress(*UNEXPECTED):
                    self.values[index].parts = self._parts(self._steps(address), distance)

    def _parts(self, steps: Iterable[tuple[str, str, int]], distance: int) -> dict[str, int]:
        parts = {}
        for step, name, address in steps:
            if name.startswith("__") or not self._is_harmless(name):
                continue
            with contextlib.suppress(*UNEXPECTED):
                if (index := self._index(address, name in self._wanted)) is None:
                    continue
                parts[step] = index
                own = distance + (1 if name in self._wanted else 3)
                if index in self._unopened and own <= _FARTHEST:
                    heapq.heappush(self._queue, (own, index))
        self._count += len(parts)
        return parts

    def _index(self, address: int, is_wanted: bool) -> int | None:
        if address not in self._by_address:
            is_code = self._python.type_name(address) == "module" or self._python.is_class(address)
            if is_code and not is_wanted:
                return None
            kind, text, has_parts = self._describe(address)
            index = len(self.values)
            if has_parts:
                self._unopened[index] = address
            else:
                index = self._leaves.setdefault((kind, text), index)
            if index == len(self.values):
                self.values.append(Value(kind, text))
            self._by_address[address] = index
        return self._by_address[address]

    def _describe(self, address: int) -> tuple[ValueKind, str, bool]:
        """Return an object's kind, its words, and whether it may have parts."""
        python = self._python
        name, ancestry = python.type_name(address), python.ancestry(address)
        if name in ("NoneType", "bool"):
            return "flag", "None" if name == "NoneType" else str(python.is_true(address)), False
        if name in ("int", "float"):
            number = python.number(address)
            text = str(number) if name == "int" else f"{number:.6g}"
            if number is None or _LARGEST_NUMBER <= abs(number) < float("inf"):
                text = ""
            if not (text and self._is_harmless(text)):
                return "object", "a number", False
            return "integer" if name == "int" else "float", text, False
        if "Enum" in ancestry:
            member = python.string(python.attributes(address)["_name_"]) or ""
            return "flag", f"{name}.{member if self._is_harmless(member) else '…'}", False
        if name == "str":
            return "string", _counted(python.memory.word(address + 16), "character"), False
        if (length := python.length(address)) is not None:
            return "size", _counted(length, "item"), length > 0
        is_tensor = not ancestry.isdisjoint(("torch._C.TensorBase", "torch._C._TensorBase"))
        if is_tensor or "numpy.ndarray" in ancestry:
            shape = (tensor_shape if is_tensor else array_shape)(python, address)
            return ("object", "an array", False) if shape is None else _shaped(shape)
        short = name.rpartition(".")[2]
        article = "an" if short[:1] in "AEIOaeio" else "a"
        return "object", f"{article} {short}", _ENDS.isdisjoint(ancestry)

    def _steps(self, address: int) -> Iterator[tuple[str, str, int]]:
        """Yield the step to each part of an object, that part's name, and its address."""
        python, ancestry = self._python, self._python.ancestry(address)
        members = python.class_members(address)
        attributes = python.attributes(address) if members is None else members
        if members is not None or "module" in ancestry:
            attributes = {n: own for n, own in attributes.items() if n in self._wanted}
        elif "Module" in ancestry and "_parameters" in attributes:
            tables = [python.names(attributes[n]) for n in _MODULE_TABLES if n in attributes]
            attributes = {n: a for n, a in attributes.items() if "_hook" not in n}
            attributes = {n: a for n, a in attributes.items() if n not in _MODULE_TABLES}
            for table in tables:
                first = list(table)[:_MOST_ITEMS]  # of numbered layers, these are enough
                attributes |= {n: a for n, a in table.items() if not n.isdecimal() or n in first}
        for name in list(attributes)[:_MOST_ATTRIBUTES]:
            if name.isidentifier() or name.isdecimal():
                yield f"[{name}]" if name.isdecimal() else f".{name}", name, attributes[name]
        length = python.length(address) or 0
        if "dict" in ancestry and length <= _MOST_KEYS:
            for key, item in python.items(address):
                word, number = python.string(key), python.integer(key)
                if word and PLAIN_WORDS.fullmatch(word):
                    yield f"[{word!r}]", word, item
                elif number is not None and 0 <= number < _MOST_KEYS:
                    yield f"[{number}]", "", item
        elif not ancestry.isdisjoint(("list", "tuple")) and length <= _MOST_KEYS:
            for index, item in enumerate(python.elements(address)[: 2 * _MOST_ITEMS]):
                # A longer list of numbers is data, such as a prompt's tokens.
                if length <= _MOST_ITEMS or python.type_name(item) not in ("int", "float", "str"):
                    yield f"[{index}]", "", item


def _shaped(shape: list[int]) -> tuple[ValueKind, str, bool]:
    return "size", f"shape {shape}", False


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
