"""Waits that are a program's normal state."""

from __future__ import annotations

from hangscope.analyzers.job import Actor
from hangscope.analyzers.motion import Motion
from hangscope.frames import FramePattern, blocking_frames

_SERVER_LOOPS = [
    FramePattern("socketserver.py", "serve_forever", "handle_request"),
    FramePattern("socket.py", "accept"),
    FramePattern("asyncio/base_events.py", "run_forever"),
    FramePattern("asyncio/runners.py", "run"),  # all that shows of uvloop
    FramePattern("grpc/_server.py", "wait_for_termination"),
]
_PARKED = [FramePattern("queue.py", "get"), FramePattern("threading.py", "wait", "join")]


def _accepts(actor: Actor) -> bool:
    # Every rank listens for its peers, so only the thread's own wait makes it a server.
    if actor.syscall == "accept":
        return True
    selects = actor.syscall in ("epoll_wait", "poll", "select")
    has_own_loop = selects and not actor.process.groups and len(blocking_frames(actor.frames)) <= 1
    return has_own_loop or (selects and actor.is_in(*_SERVER_LOOPS))


def is_serving(actor: Actor) -> bool:
    """Whether a thread waits for a server's next request, itself or through another thread."""
    if not actor.process.listening or not actor.is_alive or not actor.frames:
        return False
    if _accepts(actor) or actor.is_in(_SERVER_LOOPS[-1]):
        return True
    is_parked = actor.syscall == "pause" or actor.is_in(*_PARKED)
    return is_parked and any(_accepts(other) for other in actor.siblings if other.frames)


def is_sleeping(actor: Actor) -> bool:
    """In a `time.sleep` of the user's own; a library sleeps because it waits for something."""
    is_still = actor.motion in (Motion.BLOCKED, Motion.POLLING)
    is_own = bool(actor.frames) and not blocking_frames(actor.frames)
    return is_still and is_own and actor.is_alive and actor.syscall == "sleep"
