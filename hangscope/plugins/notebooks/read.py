"""Reads a cell's source and number from IPython 8 or 9. Its frames name no real file."""

from __future__ import annotations

from hangscope.memory.objects import Interpreter
from hangscope.memory.reader import UNEXPECTED
from hangscope.plugins.notebooks.facts import RUNNING
from hangscope.plugins.plugin import Readers
from hangscope.plugins.sample import LiveProcess, ProcessSample, UnsavedSource


def _numbers(python: Interpreter) -> dict[str, int]:
    if not (shell := python.module("IPython.core.interactiveshell").get("InteractiveShell")):
        return {}
    numbers = python.follow(
        (python.class_members(shell) or {})["_instance"], "compile", "_filename_map"
    )
    return (
        {python.string(file) or "": python.integer(n) or 0 for file, n in python.items(numbers)}
        if numbers
        else {}
    )


def note_sources(process: LiveProcess, python: Interpreter) -> None:
    """Read the text of each cell that has run since the last sample."""
    numbers = {file: n for file, n in _numbers(python).items() if file not in process.sources}
    for key, entry in python.items(python.module("linecache")["cache"]) if numbers else ():
        if (file := python.string(key) or "") in numbers:
            lines = (
                python.string(line) or "\n" for line in python.elements(python.elements(entry)[2])
            )
            name = f"{file.rpartition('/')[0]}/In[{numbers[file]}]"
            process.sources[file] = UnsavedSource(name, "".join(lines).encode(errors="replace"))


def note_cells(look: ProcessSample) -> None:
    """Give each thread that runs a cell a title, such as "cell 3"."""
    for thread in look.threads_in(RUNNING):
        numbers = _numbers(look.python)
        number = next(
            (numbers[frame.file] for frame in thread.frames if frame.file in numbers), None
        )
        thread.title = "a cell" if number is None else f"cell {number}"


READERS = Readers(before_stacks=[note_sources], threads=[note_cells], ignored_errors=UNEXPECTED)
