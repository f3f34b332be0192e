"""Processes and threads that are known only from files."""

from __future__ import annotations

from collections.abc import Sequence

from hangscope import frameworks
from hangscope.frames import own_start
from hangscope.model.capture import Frame, Origin, Process, Role, Sample, Thread
from hangscope.patterns import FramePattern
from hangscope.plugins.torch.facts import LOADER_WORKER

_LAUNCHERS = [
    FramePattern("torch/distributed/launcher/api.py"),
    FramePattern("torch/multiprocessing/spawn.py", "start_processes", "join"),
    *frameworks.LAUNCHER_FRAMES,
]
_WORKERS = [LOADER_WORKER, FramePattern("multiprocessing/pool.py", "worker")]
_HELPERS = [
    FramePattern("multiprocessing/resource_tracker.py"),
    FramePattern("torch/_inductor/compile_worker/__main__.py"),
]


def recorded_process(
    origin: Origin, *, rank: int | None = None, world_size: int | None = None
) -> Process:
    role: Role = "main" if rank is None else "rank"
    return Process("", 0, role=role, rank=rank, world_size=world_size, origins=[origin])


def still_thread(tid: int, name: str, looks: Sequence[list[Frame]]) -> Thread:
    """Build a sleeping thread with a sample for each stack, all at time 0: files give no times."""
    thread = Thread(tid, name)
    for frames in looks:
        if frames not in thread.stacks:
            thread.stacks.append(frames)
        thread.samples.append(Sample(0.0, "S", 0, 0, stack=thread.stacks.index(frames)))
    return thread


def role_of(frames: Sequence[Frame]) -> Role | None:
    """Return "worker" or "launcher" if a main thread's stack shows its process to be one."""
    own = frames[own_start(frames) :]
    if any(pattern.find(own) for pattern in (*_WORKERS, *_HELPERS)):
        return "worker"
    return "launcher" if any(pattern.find(own) for pattern in _LAUNCHERS) else None
