"""Reading the stacks that Python's faulthandler prints."""

from __future__ import annotations

import re
from collections.abc import Iterable

from hangscope.model.capture import Frame

_THREAD = re.compile(r"(?:Current thread|Thread) (0x[0-9a-f]+)")
_FRAME = re.compile(r'\s+File "(.*)", line (\d+) in (.*)')


def parse_stacks(lines: Iterable[str]) -> dict[int, list[Frame]]:
    """Return the stacks by `threading.get_ident()`, newest thread first, outermost frame first."""
    stacks: dict[int, list[Frame]] = {}
    frames: list[Frame] = []
    for line in lines:
        if thread := _THREAD.match(line):
            frames = stacks[int(thread[1], 16)] = []
        elif frame := _FRAME.fullmatch(line):
            frames.insert(0, Frame(frame[1], int(frame[2]), frame[3]))
    return stacks
