"""What the shape of the user's code says about two ranks that stand at different lines."""

from __future__ import annotations

from hangscope.analyzers.alignment import shared_depth
from hangscope.analyzers.stacks import place
from hangscope.analyzers.thread import ThreadNode
from hangscope.model.capture import Block, Frame
from hangscope.model.diagnosis import Location


def _own_blocks(thread: ThreadNode, other: ThreadNode) -> list[tuple[Frame, Block]]:
    """The loops and branches that `thread` is inside and `other` is not, outermost first."""
    depth = shared_depth([thread, other])
    theirs = other.user_frames[depth : depth + 1]

    def is_shared(frame: Frame, block: Block) -> bool:
        return any(place(f)[:2] == place(frame)[:2] and f.line in block for f in theirs)

    return [
        (frame, block)
        for frame in thread.user_frames[depth:]
        for block in thread.blocks(frame)
        if not is_shared(frame, block)
    ]


def own_condition(thread: ThreadNode, other: ThreadNode) -> Location | None:
    """The outermost `if` that `thread` took and `other` did not."""
    for frame, block in _own_blocks(thread, other):
        if block.kind == "if" and not block.periodic:
            return Location(frame.file, block.header, frame.function)
    return None


def loop_left(inside: ThreadNode, outside: ThreadNode) -> Location | None:
    """The loop that one rank is still in and the other has finished, where nothing else differs.

    A rank that skipped a collective under some condition also ends up past the loop, so a
    collective that can be skipped is no sign of uneven work.
    """
    if own_condition(inside, outside) or own_condition(outside, inside):
        return None
    known = (rule(inside, outside) for rule in inside.job.rules.loops_left)
    return _own_loop_left(inside, outside) or next(filter(None, known), None)


def _own_loop_left(inside: ThreadNode, outside: ThreadNode) -> Location | None:
    loops = [(frame, block) for frame, block in _own_blocks(inside, outside) if block.kind != "if"]
    if not loops:
        return None
    depth = shared_depth([inside, outside])
    if depth >= len(outside.user_frames) or any(block.skippable for _, block in loops):
        return None
    ours, theirs = inside.user_frames[depth], outside.user_frames[depth]
    if place(ours)[:2] != place(theirs)[:2]:
        return None
    in_outer_loop = any(
        block.kind != "if" and ours.line in block for block in outside.blocks(theirs)
    )
    if theirs.line < ours.line and not in_outer_loop:
        return None  # it has yet to reach the loop
    frame, loop = loops[-1]
    return Location(frame.file, loop.start, frame.function)


def belong_together(first: ThreadNode, second: ThreadNode) -> bool:
    """Whether two call sites are the two halves of one exchange.

    So they are in `if rank == 0: broadcast(a)` / `else: broadcast(b)`, and in the pair of barriers
    around work that one rank does first: branches of one function that make the same calls.
    """
    depth = shared_depth([first, second])
    ours, theirs = first.user_frames[depth:], second.user_frames[depth:]
    if not ours or not theirs:
        return True
    return (
        place(ours[0])[:2] == place(theirs[0])[:2]
        and list(map(place, ours[1:])) == list(map(place, theirs[1:]))
        and own_condition(first, second) is not None
        and own_condition(second, first) is not None
    )


def progress(thread: ThreadNode) -> str:
    """Return the thread's loop counters as text, such as `epoch=2, step=17`."""
    counters = {
        name: number
        for frame in thread.running_frames
        for block in thread.blocks(frame)
        for name in block.counters
        if name != "_" and (number := frame.integer(name)) is not None
    }
    return ", ".join(f"{name}={number}" for name, number in counters.items())
