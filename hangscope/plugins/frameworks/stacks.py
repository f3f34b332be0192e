"""What the frameworks in a stack say of it: the call that it is in, and their words for a fix."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from hangscope.analyzers.alignment import shared_depth
from hangscope.analyzers.stacks import place
from hangscope.analyzers.thread import ThreadNode
from hangscope.frames import blocking_frames, is_framework
from hangscope.frameworks import FRAMEWORKS
from hangscope.frameworks.framework import Collective, Framework, Mistake
from hangscope.model.capture import Frame
from hangscope.model.diagnosis import Location
from hangscope.patterns import bare_name


def in_use(frames: Iterable[Frame]) -> list[Framework]:
    """Return the frameworks that have a frame among `frames`."""
    # An environment or a project may be named after a framework, too.
    paths = {f.file for f in frames if is_framework(f) or "/torch/distributed/" in f.file}
    files = [Frame(path.rpartition("-packages")[2], 0, "") for path in paths]
    return [known for known in FRAMEWORKS if any(p.find(files) for p in known.files)]


def fix_for(mistake: Mistake, frames: Iterable[Frame]) -> str | None:
    return next((known.fixes[mistake] for known in in_use(frames) if mistake in known.fixes), None)


def fix_for_values(names: Sequence[str], frames: Iterable[Frame]) -> str | None:
    """Return the fix for a framework's own variable, if one of these is such."""
    fixes = (known.states.get(n.rpartition(".")[2]) for known in in_use(frames) for n in names)
    return next(filter(None, fixes), None)


def fixes_within(frames: Sequence[Frame]) -> list[str]:
    """Return the fixes that hold only within certain functions, for those among `frames`."""
    return [fix for known in in_use(frames) for at, fix in known.within if at.find(frames)]


def is_in_step(frames: Sequence[Frame]) -> bool:
    """Return whether a framework is running a step of its model in this stack."""
    patterns = (pattern for known in in_use(frames) for pattern in (*known.step, *known.passes))
    return any(pattern.find(frames) for pattern in patterns)


def collective_in(frames: Sequence[Frame]) -> tuple[Collective, str] | None:
    """Return the framework's collective that the user's innermost line has led to, and its name."""
    library = blocking_frames(frames)
    candidates = [collective for known in in_use(library) for collective in known.collectives]
    for index, frame in enumerate(library):
        for found in candidates:
            if found.pattern.find(library[index : index + 2]) is frame:
                return found, found.name or f"`{found.prefix}{bare_name(frame)}()`"
    return None


def loop_left(inside: ThreadNode, outside: ThreadNode) -> Location | None:
    """Return the user's line that began a framework's loop, which only one rank is still in."""
    for framework in in_use(inside.frames):
        step = next(filter(None, (p.find(inside.frames) for p in framework.step)), None)
        if step is None or any(pattern.find(outside.frames) for pattern in framework.step):
            continue
        depth = shared_depth([inside, outside])
        later = {id(frame) for frame in inside.frames[inside.frames.index(step) :]}
        callers = [frame for frame in inside.user_frames if id(frame) not in later]
        if not callers:
            return None
        if any(pattern.find(outside.frames) for pattern in framework.after_steps):
            # A call that the others may have skipped is as likely to be the mistake.
            found = collective_in(outside.frames)
            has_left = len(outside.user_frames) == len(callers) == depth
            has_left &= not (found and found[0].weight)
        else:
            has_left = depth < len(callers) and _is_further(outside, callers[depth], depth)
        return inside.locate(callers[-1]) if has_left else None
    return None


def _is_further(thread: ThreadNode, than: Frame, depth: int) -> bool:
    own = thread.user_frames[depth : depth + 1]
    return any(place(frame)[:2] == place(than)[:2] and frame.line > than.line for frame in own)
