"""What the frameworks in a stack say of it: the call that it is in, and their words for a fix."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import lru_cache

from hangscope.frames import blocking_frames, is_framework
from hangscope.frameworks import FRAMEWORKS, POLLING_FRAMES
from hangscope.frameworks.framework import Collective, Framework, Mistake
from hangscope.model.capture import Frame
from hangscope.patterns import bare_name


def in_use(frames: Iterable[Frame]) -> list[Framework]:
    # An environment or a project may be named after a framework, too.
    paths = {f.file for f in frames if is_framework(f) or "/torch/distributed/" in f.file}
    files = [Frame(path.rpartition("-packages")[2], 0, "") for path in paths]
    return [known for known in FRAMEWORKS if any(p.find(files) for p in known.files)]


def fix_for(mistake: Mistake, frames: Iterable[Frame]) -> str | None:
    return next((known.fixes[mistake] for known in in_use(frames) if mistake in known.fixes), None)


def collective_in(frames: Sequence[Frame]) -> tuple[Collective, str] | None:
    """The one that the user's innermost line has led to, and its name."""
    library = blocking_frames(frames)
    candidates = [collective for known in in_use(library) for collective in known.collectives]
    for index, frame in enumerate(library):
        for found in candidates:
            if found.pattern.find(library[index : index + 2]) is frame:
                return found, found.name or f"`{found.prefix}{bare_name(frame)}()`"
    return None


def is_polling(frames: Sequence[Frame]) -> bool:
    """Whether a stack is in a loop that runs without getting anything done."""
    return any(_is_in_polling_code(frame.file, frame.function) for frame in blocking_frames(frames))


@lru_cache(maxsize=1 << 14)
def _is_in_polling_code(file: str, function: str) -> bool:
    return any(pattern.matches(Frame(file, 0, function)) for pattern in POLLING_FRAMES)
