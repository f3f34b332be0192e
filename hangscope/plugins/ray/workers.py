"""Which thread of a Ray worker runs the user's code."""

from __future__ import annotations

from hangscope import frames as known
from hangscope.model.capture import Process, Thread
from hangscope.patterns import FramePattern
from hangscope.plugins.ray.facts import RAY_PROCESS
from hangscope.plugins.torch.facts import C10D

# Ray 2.61.
RAY = FramePattern("ray/")
RAY_WORKER = FramePattern("ray/_private/worker.py", "main_loop")
GET = FramePattern("ray/_private/worker.py", "get_objects")
WAIT = FramePattern("ray/_private/worker.py", "wait")
GROUP_WAIT = FramePattern("ray/util/placement_group.py", "_call_placement_group_ready")


def hosted_thread(process: Process, main: Thread) -> Thread | None:
    """Return the thread that runs the user's code while a Ray worker's main thread idles.

    Ray Train works this way, and so does a threaded or async actor.
    """
    if not RAY_WORKER.find(main.frames[:3]) or known.user_frames(main.frames):
        return None
    users = [
        thread for thread in process.threads if known.user_frames(thread.frames) and not thread.task
    ]
    # One that the user's code has started itself begins in that code, and not in Ray's.
    hosted = [thread for thread in users if RAY.find(thread.frames)] or users
    hosted = [
        thread for thread in hosted if process.fact(RAY_PROCESS) is None or RAY.find(thread.frames)
    ]
    return min(hosted, key=lambda t: (not C10D.find(t.frames), t.tid), default=None)
