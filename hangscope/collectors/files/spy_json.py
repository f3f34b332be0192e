"""Files that hold the output of `py-spy dump --json`."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from itertools import groupby

import msgspec

from hangscope.collectors.files.logs.notes import Note, Stack
from hangscope.collectors.files.logs.thread_dumps import KEPT_LOCALS
from hangscope.collectors.files.logs.tracebacks import DEEPEST
from hangscope.collectors.files.source import Source
from hangscope.collectors.spy_format import SpyThread
from hangscope.model.capture import Frame, NativeFrame

LARGEST = 256 << 20
_START = re.compile(r"\[")


def read_spy_json(source: Source) -> list[Note]:
    """Return a note with the stacks of each process in the file, or raise ValueError.

    The file may hold several JSON documents, as a shell loop over pids leaves.
    """
    if source.size > LARGEST:
        raise ValueError(f"it is over {LARGEST >> 20} MiB")
    return [
        Note(
            "stacks",
            "",
            number,
            fields={"tool": "py-spy", "pid": str(pid)},
            stacks=[*map(_stack, own)],
        )
        for number, threads in enumerate(_documents(source.read().decode("utf-8", "replace")), 1)
        for pid, own in groupby(threads, key=lambda thread: thread.pid)
    ]


def _documents(text: str) -> Iterator[list[SpyThread]]:
    position = 0
    while start := _START.search(text, position):
        document, position = json.JSONDecoder().raw_decode(text, start.start())
        yield msgspec.convert(document, list[SpyThread])


def _stack(thread: SpyThread) -> Stack:
    stack = Stack(thread.thread_name or "", thread.os_thread_id or thread.thread_id)
    for frame in reversed(thread.frames[:DEEPEST]):
        if frame.module:
            stack.native.append(NativeFrame(frame.name, frame.module.rpartition("/")[2]))
            continue
        variables = {v.name: v.repr or "" for v in frame.locals or () if v.name in KEPT_LOCALS}
        kept = {name: value for name, value in variables.items() if value.isdecimal()}
        stack.frames.append(Frame(frame.filename, frame.line, frame.name, kept))
    return stack
