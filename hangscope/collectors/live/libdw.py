"""Unwinding copies of threads, and naming their frames, with the libdw that pystack brings.

pystack itself needs a process paused until it has named every frame, which can take seconds. That
its extension links libdw is no promise of pystack's, so pyproject.toml pins the version.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import platform
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from ctypes import CFUNCTYPE, POINTER, byref, c_bool, c_char_p, c_int, c_uint, c_uint64, c_void_p
from importlib.util import find_spec
from typing import Any, NamedTuple

from hangscope.collectors.live.thread_copies import ThreadCopy

_MOST_FRAMES = 512  # also ends a walk that goes in circles, as one through musl can
_GO_ON, _STOP = 0, 1
_SIGNATURE_BITS, _SIGNATURE_MASK = -2, 0xFFFF << 48  # AArch64 may sign return addresses
_FUNCTIONS: dict[str, tuple[Any, ...]] = {  # the result's type, then the arguments'
    "dwfl_begin": (c_void_p, c_void_p),
    "dwfl_end": (None, c_void_p),
    "dwfl_report_module": (c_void_p, c_void_p, c_char_p, c_uint64, c_uint64),
    "dwfl_report_end": (c_int, c_void_p, c_void_p, c_void_p),
    "dwfl_attach_state": (c_bool, c_void_p, c_void_p, c_int, c_void_p, c_void_p),
    "dwfl_getthread_frames": (c_int, c_void_p, c_int, c_void_p, c_void_p),
    "dwfl_thread_state_registers": (c_bool, c_void_p, c_int, c_uint, POINTER(c_uint64)),
    "dwfl_thread_state_register_pc": (None, c_void_p, c_uint64),
    "dwfl_frame_pc": (c_bool, c_void_p, POINTER(c_uint64), POINTER(c_bool)),
    "dwfl_addrmodule": (c_void_p, c_void_p, c_uint64),
    "dwfl_module_addrname": (c_char_p, c_void_p, c_uint64),
    "__cxa_demangle": (c_char_p, c_char_p, c_void_p, c_void_p, c_void_p),
}
_FindFile = CFUNCTYPE(c_int, c_void_p, c_void_p, c_char_p, c_uint64, c_void_p, c_void_p)
_NextThread = CFUNCTYPE(c_int, c_void_p, c_void_p, c_void_p)
_GetThread = CFUNCTYPE(c_bool, c_void_p, c_int, c_void_p, c_void_p)
_ReadWord = CFUNCTYPE(c_bool, c_void_p, c_uint64, POINTER(c_uint64), c_void_p)
_SetRegisters = CFUNCTYPE(c_bool, c_void_p, c_void_p)
_TakeFrame = CFUNCTYPE(c_int, c_void_p, c_void_p)


class Module(NamedTuple):
    """A file of machine code in a process."""

    name: str
    identity: str  # the same wherever this very file is loaded
    start: int
    end: int
    open: Callable[[], int]  # a descriptor; raises OSError


# Cached, since each lookup searches a whole symbol table, and a host's ranks need the same ones.
_symbols: dict[tuple[str, int], str] = {}


@functools.cache
def _library() -> ctypes.CDLL:
    """Load pystack's extension, whose handle also finds the functions of the libdw it links."""
    if not ((found := find_spec("pystack._pystack")) and found.origin):
        raise ImportError("pystack is not installed")
    library = ctypes.CDLL(found.origin)
    for name, (result, *arguments) in _FUNCTIONS.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library


def unwind(
    pid: int, modules: Sequence[Module], copies: Mapping[int, ThreadCopy]
) -> dict[int, list[tuple[str, str]]]:
    """Return each thread's frames as (symbol, library), outermost first."""
    libdw, walk = _library(), _Walk()
    with _session(modules) as (session, by_handle):
        if not libdw.dwfl_attach_state(session, None, pid, walk.callbacks, None):
            raise OSError("none of its libraries could be opened")

        @functools.cache
        def name(address: int) -> tuple[str, str]:
            handle = libdw.dwfl_addrmodule(session, address)
            if (module := by_handle.get(handle)) is None:
                return "???", ""
            if (key := (module.identity, address - module.start)) not in _symbols:
                _symbols[key] = _demangled(libdw.dwfl_module_addrname(handle, address) or b"???")
            return _symbols[key], module.name

        return {
            tid: [name(address) for address in reversed(walk.addresses(session, tid, copy))]
            for tid, copy in copies.items()
        }


@contextlib.contextmanager
def _session(modules: Sequence[Module]) -> Iterator[tuple[int, dict[int, Module]]]:
    """Yield a libdw session that knows these modules, and the modules by their handles.

    They are reported one by one, since libdw's own search would attach to the process with SIGSTOP.
    """
    libdw, by_handle = _library(), dict[int, Module]()

    def open_file(handle: int, *_: object) -> int:
        try:
            return by_handle[handle].open()
        except OSError:
            return -1

    # By build id, debug files are looked for on this machine only, and on no server.
    callbacks = _table(finder := _FindFile(open_file), libdw.dwfl_build_id_find_debuginfo, 0, 0)
    session = libdw.dwfl_begin(callbacks)
    try:
        for module in modules:
            name = os.fsencode(module.name)
            by_handle[libdw.dwfl_report_module(session, name, module.start, module.end)] = module
        libdw.dwfl_report_end(session, None, None)
        yield session, by_handle
    finally:
        libdw.dwfl_end(session)
        del finder  # which the table does not keep alive


class _Walk:
    """Serves libdw one thread's copy at a time."""

    def __init__(self) -> None:
        self._copy = ThreadCopy(0, {}, 0, b"")
        self._functions = (
            _NextThread(lambda *_: 0),
            _GetThread(lambda *_: True),
            _ReadWord(self._read_word),
            _SetRegisters(self._set_registers),
        )
        self.callbacks = _table(*self._functions, 0, 0)

    def addresses(self, session: int, tid: int, copy: ThreadCopy) -> list[int]:
        """Return a thread's code addresses, innermost first, as far as its copied stack leads."""
        self._copy, libdw, found = copy, _library(), list[int]()

        def take(frame: int, _: object) -> int:
            counter, is_exact = c_uint64(), c_bool()
            if not libdw.dwfl_frame_pc(frame, byref(counter), byref(is_exact)):
                return _STOP
            found.append(counter.value - (not is_exact.value))  # a return address follows its call
            return _GO_ON if len(found) < _MOST_FRAMES else _STOP

        libdw.dwfl_getthread_frames(session, tid, _TakeFrame(take), None)
        return found

    def _read_word(self, _session: int, address: int, result: Any, _: object) -> bool:
        offset = address - self._copy.stack_start
        if not 0 <= offset <= len(self._copy.stack) - 8:
            return False
        result[0] = int.from_bytes(self._copy.stack[offset : offset + 8], sys.byteorder)
        return True

    def _set_registers(self, thread: int, _: object) -> bool:
        signing = {_SIGNATURE_BITS: _SIGNATURE_MASK} if platform.machine() == "aarch64" else {}
        for number, value in (self._copy.registers | signing).items():
            _library().dwfl_thread_state_registers(thread, number, 1, byref(c_uint64(value)))
        _library().dwfl_thread_state_register_pc(thread, self._copy.counter)
        return True


def _table(*functions: Any) -> ctypes.Array[c_void_p]:
    return (c_void_p * len(functions))(*(ctypes.cast(f, c_void_p).value for f in functions))


def _demangled(symbol: bytes) -> str:
    symbol = symbol.partition(b"@")[0]
    if symbol.startswith(b"_Z"):
        symbol = getattr(_library(), "__cxa_demangle")(symbol, None, None, None) or symbol
    return symbol.decode(errors="replace")
