"""Core files of Python processes, through pystack."""

from __future__ import annotations

import logging
import os
import re
import shutil
import signal
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from hangscope.collectors.files.logs.thread_dumps import KEPT_LOCALS
from hangscope.collectors.files.recorded import recorded_process, role_of, still_thread
from hangscope.collectors.files.source import Source
from hangscope.collectors.redact import Redactor
from hangscope.model.capture import Capture, Crash, Frame, NativeFrame
from hangscope.plugins.launchers.variables import given_rank

if TYPE_CHECKING:
    from pystack.types import PyThread

_TAIL = 32 << 20  # the environment is on the main thread's stack, which a core holds last
_VARIABLE = re.compile(rb"\0([A-Z][A-Z\d_]{2,40})=([ -~]{0,500})(?=\0)")
# A core of SIGABRT or SIGQUIT was asked for, by a watchdog or a person, of a process that waited.
_FAULTS = ("SIGSEGV", "SIGBUS", "SIGILL", "SIGFPE")


def read_core(source: Source, scratch: Path) -> Capture:
    if source.start == 0 and os.path.getsize(source.path) == source.size:
        return _read(Path(source.path), source)
    with tempfile.NamedTemporaryFile(dir=scratch) as copy, source.open() as packed:
        shutil.copyfileobj(packed, copy)
        copy.flush()
        return _read(Path(copy.name), source)


def _read(path: Path, source: Source) -> Capture:
    try:
        from pystack.engine import CoreFileAnalyzer, NativeReportingMode
        from pystack.engine import get_process_threads_for_core as read_threads
    except ImportError:
        raise ValueError("that needs Linux") from None
    from hangscope.collectors.files.core_program import read_program  # needs Linux too

    logging.disable()
    os.environ.pop("DEBUGINFOD_URLS", None)  # it would ask a server for every library
    core = CoreFileAnalyzer(path)
    program = _interpreter(Path(core.extract_executable()), [m.path for m in core.extract_maps()])
    threads = read_threads(path, program, native_mode=NativeReportingMode.ALL, locals=True)
    variables = {
        name.decode(): value.decode()
        for name, value in _VARIABLE.findall(source.read(max(source.size - _TAIL, 0)))
    }
    rank, size, _ = given_rank(variables) or (None, None, "")
    process = recorded_process("core", rank=rank, world_size=size)
    process.pid, process.name = core.extract_pid(), source.name.rpartition("/")[2]
    process.parent = core.extract_ps_info().get("ppid", 0)
    process.environment = Redactor().environment(variables)
    for found in threads:
        name = "MainThread" if found.tid == process.pid else found.name or str(found.tid)
        process.threads.append(thread := still_thread(found.tid, name, [_frames(found)]))
        thread.native = [NativeFrame(f.symbol, Path(f.library).name) for f in found.native_frames]
    frames = process.main_thread.frames if process.main_thread else []
    process.role = role_of(frames) or process.role
    number = core.extract_failure_info().get("si_signo")
    if any(number == getattr(signal, name) for name in _FAULTS):
        process.state, process.exit_status = "ended", -int(number or 0)
        process.crash = Crash(frames=frames)
    return Capture([read_program(path, process)], [process])


def _interpreter(named: Path, mapped: list[Path | None]) -> Path:
    """Return the Python that the process ran, which is the first file that it had mapped.

    `named` is only a fallback: if a script was run by its `#!` line, the core names the script.
    """
    first = next(filter(None, mapped), named)
    if not first.is_file():
        raise ValueError(f"its program, {first}, is not on this machine")
    return first


def _frames(thread: PyThread) -> list[Frame]:
    return [
        Frame(
            frame.code.filename,
            frame.code.location.lineno,
            frame.code.scope,
            {
                name: value
                for name, value in {**frame.arguments, **frame.locals}.items()
                if name in KEPT_LOCALS and value.isdecimal()
            },
        )
        for frame in thread.frames
    ]
