"""Whether a Python program has dealt with a signal, read from its interpreter's memory."""

from __future__ import annotations

import contextlib
import re
import signal
import struct

from hangscope.memory.frames import is_without_effect, thread_states
from hangscope.memory.objects import Interpreter, find_runtime
from hangscope.memory.process import ProcessMemory
from hangscope.memory.reader import Unreadable
from hangscope.system import procfs

# CPython keeps, for each signal from 0 to 64, whether it waits for its handler, and that handler.
# The table has no symbol. It is found by its end: real-time signals, all with the same default.
_ENTRY = struct.Struct("=i4xQ")
_SIGNALS = 65
_DEFAULTS = re.compile(rb"(\0{8}[^\0].{5}\0\0|\0{9}[^\0].{4}\0\0)\1{7,}", re.DOTALL)
_WRITABLE = re.compile(r"^(\w+)-(\w+) rw", re.MULTILINE)
_LARGEST_DATA = 8 << 20


def has_handled(memory: ProcessMemory, number: int) -> bool:
    """Whether the program has dealt with a signal that it was sent. Raises Unreadable.

    It has not if its main thread has been in native code since, or if its handler can do nothing.
    """
    is_waiting, handler = _entry(memory, number)
    with contextlib.suppress(Unreadable):
        return not (is_waiting or is_without_effect(Interpreter(memory), handler))
    return not is_waiting


def _entry(memory: ProcessMemory, number: int) -> tuple[bool, int]:
    data = _static_data(memory)
    for defaults in _DEFAULTS.finditer(data):
        for end in range(defaults.end(), defaults.end() + 16 * _ENTRY.size, _ENTRY.size):
            table = data[max(0, end - _SIGNALS * _ENTRY.size) : end]
            if len(table) == _SIGNALS * _ENTRY.size:
                waiting, handlers = zip(*_ENTRY.iter_unpack(table), strict=True)
                is_default = handlers[signal.SIGKILL] == handlers[signal.SIGSTOP]
                if is_default and not handlers[0] and all(handlers[1:]):
                    return bool(waiting[number]), handlers[number]
    raise Unreadable


def _static_data(memory: ProcessMemory) -> bytes:
    """The interpreter's variables: the mapping that holds `_PyRuntime`, and the one after it."""
    runtime, _ = find_runtime(memory)
    mapped = _WRITABLE.findall(procfs.read(f"/proc/{memory.pid}/maps"))
    ends = {int(start, 16): int(end, 16) for start, end in mapped}
    start = max((start for start in ends if start <= runtime), default=0)
    end = ends.get(ends.get(start, 0), ends.get(start, 0))
    return memory.read(start, min(end - start, _LARGEST_DATA))


def is_handling_interrupt(python: Interpreter) -> bool:
    """Whether a thread is in an `except` or `finally` for KeyboardInterrupt. Raises Unreadable."""
    active = python.module("threading").get("_active")
    idents = [python.integer(ident) or 0 for ident, _ in python.items(active)] if active else []
    for state in {python.first_thread_state(), *thread_states(python, idents).values()}:
        # One of its fields points to the exception in hand, or before 3.11 to its type and it.
        for field in python.memory.words(state, 32):
            for candidate in python.memory.words_or_none(field, 2):
                with contextlib.suppress(Unreadable):
                    if python.type_name(candidate) == "KeyboardInterrupt":
                        return True
    return False
