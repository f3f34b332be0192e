"""What `py-spy dump --json` prints, of a live process or into a file."""

from __future__ import annotations

import msgspec


class SpyLocal(msgspec.Struct):
    name: str
    addr: int = 0
    repr: str | None = None


class SpyFrame(msgspec.Struct):
    name: str
    filename: str
    line: int
    module: str | None = None  # of a native frame
    locals: list[SpyLocal] | None = None


class SpyThread(msgspec.Struct):
    thread_id: int  # its pthread_t
    frames: list[SpyFrame]  # innermost first
    pid: int = 0
    thread_name: str | None = None
    os_thread_id: int | None = None
    owns_gil: bool = False
