"""Threads that want the GIL, and native code that blocks without letting go of it."""

from __future__ import annotations

from hangscope.analyzers import claims, libraries, wording
from hangscope.analyzers.graph import Cycle, DeadEnd, WaitGraph
from hangscope.analyzers.label import Label
from hangscope.analyzers.liveness import Basis, Kind
from hangscope.analyzers.motion import Motion, span
from hangscope.analyzers.node import Wait
from hangscope.analyzers.thread import ThreadNode

_SWITCH_INTERVAL = 0.01  # a thread that wants the GIL asks for it every 5 ms
_FEWEST_ASKS_PER_SECOND = 20


def keeps_gil(thread: ThreadNode) -> bool:
    """Whether it has held the GIL throughout: blocked, or in one long native call."""
    seen = [sample for sample in thread.samples if sample.stack is not None]
    # Python code would have let go of it when asked.
    ignores_requests = thread.motion is Motion.SPINNING and any(map(wants_gil, thread.siblings))
    is_still = thread.is_alive and (thread.motion is Motion.BLOCKED or ignores_requests)
    return is_still and len(seen) > 1 and all(sample.holds_gil for sample in seen)


def wants_gil(thread: ThreadNode) -> bool:
    if thread.motion is not Motion.POLLING or not thread.frames or thread.has_moved:
        return False
    if thread.syscall is None:  # caught between two waits
        wakings = thread.samples[-1].switches - thread.samples[0].switches
        return wakings > _FEWEST_ASKS_PER_SECOND * span(thread.samples)
    return (
        thread.syscall == "futex"
        and thread.wakes_in is not None
        and thread.wakes_in <= _SWITCH_INTERVAL
    )


def gil_wait(thread: ThreadNode) -> Wait | None:
    # Whatever else a thread waits for, it needs the GIL to go on.
    is_held_up = wants_gil(thread) or (thread.is_main and thread.motion is not Motion.BLOCKED)
    keepers = [other for other in thread.siblings if keeps_gil(other)] if is_held_up else []
    return Wait(keepers, "wants the GIL", is_withheld=True, kind=Kind.GIL) if keepers else None


def blocked_with_gil(thread: ThreadNode, graph: WaitGraph) -> DeadEnd | None:
    """Return a dead end for a thread that is blocked in native code while it holds the GIL.

    No other Python thread can run to end that wait.
    """
    if thread.motion is not Motion.BLOCKED or not keeps_gil(thread) or thread.ends_soon:
        return None
    return DeadEnd(Basis.INFERRED if claims.is_lasting(thread) else Basis.GUESSED)


def explain_gil(thread: ThreadNode, graph: WaitGraph) -> Label | None:
    if not keeps_gil(thread) or thread.ends_soon:
        return None
    starved = [other for other in thread.all_siblings if wants_gil(other)]
    evidence = (
        [f"{wording.subject(starved, with_owner=False).waits} for the GIL"] if starved else []
    )
    if thread.motion.is_work:  # which may end; it matters only to a thread that waits for the GIL
        if not claims.waiters_by(Kind.GIL, thread, graph):
            return None
        return Label(
            "gil-held",
            lambda culprits, _: f"{culprits.is_} computing in native code, holding the GIL",
            evidence=[*evidence, "samples cannot tell whether this call will end"],
            help=["if it does not, look for a runaway input, or run it in a process of its own"],
        )
    return Label(
        "gil-held",
        lambda culprits, _: f"{culprits.is_} blocked in native code, holding the GIL",
        evidence=evidence,
        help=[
            libraries.advice(thread)
            or "release the GIL around that call (py::gil_scoped_release, or CDLL for PyDLL)"
        ],
    )


def explain_gil_cycle(cycle: Cycle, graph: WaitGraph) -> Label | None:
    return explain_gil(cycle.culprits[0], graph) if cycle.waiting_for(Kind.GIL) else None
