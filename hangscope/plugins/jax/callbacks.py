"""Host callbacks: a computation waits for its callback, which must not wait for a computation."""

from __future__ import annotations

from hangscope.analyzers.graph import Cycle, WaitGraph
from hangscope.analyzers.label import Label
from hangscope.analyzers.liveness import Basis, Kind
from hangscope.analyzers.motion import Motion
from hangscope.analyzers.node import Wait
from hangscope.analyzers.thread import ThreadNode
from hangscope.patterns import FramePattern
from hangscope.plugins.jax.calls import has_busy_threads, runs_on_cpu, waits_for_result

_CALLBACKS = [
    FramePattern("jax/_src/callback.py", "pure_callback_impl", "io_callback_impl"),
    FramePattern("jax/_src/debugging.py", "debug_callback_impl"),
]


def _is_callback(thread: ThreadNode) -> bool:
    return any(map(thread.stack.has, _CALLBACKS))


def callback_wait(thread: ThreadNode) -> Wait | None:
    if "jax" not in thread.process.versions or thread.motion is not Motion.BLOCKED:
        return None
    callbacks = list(filter(_is_callback, thread.job.threads(thread.process)))
    if not callbacks or not waits_for_result(thread) or has_busy_threads(thread):
        return None
    # A GPU may be at work on what the callback has asked of it.
    if _is_callback(thread) and thread.awaits_working_device:
        return None
    basis = (
        Basis.INFERRED if runs_on_cpu(thread.process) or not _is_callback(thread) else Basis.GUESSED
    )
    return Wait(callbacks, "a computation", basis=basis, needs_all=False, kind=Kind.ANSWER)


def explain_callback_cycle(cycle: Cycle, graph: WaitGraph) -> Label | None:
    threads = cycle.members
    if cycle.meetings or not all(_is_callback(t) and waits_for_result(t) for t in threads):
        return None
    return Label(
        "lock-deadlock",
        "a host callback waits for JAX, which is busy with the computation that called it",
        evidence=["no thread of XLA's is at work"],
        help=[
            "use NumPy inside a callback: convert its arguments with `np.asarray`, and call no JAX"
        ],
    )
