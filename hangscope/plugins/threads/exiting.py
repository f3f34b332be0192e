"""A program that is over, in a process that cannot end."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain

from hangscope import frames as known
from hangscope.analyzers import claims, idling, libraries, wording
from hangscope.analyzers.exits import THREADS_SHUTDOWN, is_exiting
from hangscope.analyzers.graph import Cycle, DeadEnd, Outside, WaitGraph
from hangscope.analyzers.label import Label
from hangscope.analyzers.liveness import Basis
from hangscope.analyzers.motion import Motion
from hangscope.analyzers.node import Wait
from hangscope.analyzers.thread import ThreadNode


def _exiting_behind(thread: ThreadNode, graph: WaitGraph) -> ThreadNode | None:
    """Return `thread` if it is exiting, or else the nearest exiting waiter within its rank."""
    return next(filter(is_exiting, chain([thread], graph.nearby_waiters(thread))), None)


def kept_exit(thread: ThreadNode, graph: WaitGraph) -> DeadEnd | None:
    """Return a dead end for a thread that keeps a finished program alive.

    A program may leave its work to threads, so one that works or serves does not usually count.
    """
    main = _exiting_behind(thread, graph)
    if main is None or not thread.is_alive or thread.ends_soon:
        return None
    if _is_too_late(main, thread, graph):
        return DeadEnd(Basis.GUESSED if thread.motion.is_work else Basis.INFERRED)
    is_still = thread.motion is Motion.BLOCKED or (
        thread.motion is Motion.POLLING and not thread.has_moved
    )
    if not is_still or idling.is_serving(thread):
        return None
    if _works_periodically(thread) and not thread.job.ranks:
        return DeadEnd(Basis.GUESSED, Outside("the end of its work", "unknown"))
    is_sure = thread.motion is Motion.BLOCKED and claims.is_lasting(thread)
    return DeadEnd(Basis.INFERRED if is_sure else Basis.GUESSED)


def _is_too_late(main: ThreadNode, keeper: ThreadNode, graph: WaitGraph) -> bool:
    """Return whether the work of `keeper` no longer matters to the exiting program.

    That is so if the program raised or ranks wait for it. If `keeper` is at work, it takes both.
    """
    signs = claims.waiting_meeting(main, graph)[0] is not None, main.process.exception is not None
    return all(signs) if keeper.motion.is_work else any(signs)


def explain_failed_exit(thread: ThreadNode, graph: WaitGraph) -> Label | None:
    main = _exiting_behind(thread, graph)
    is_late = main is not None and _is_too_late(main, thread, graph)
    return explain_blocked_exit(thread, graph) if is_late else None


def explain_blocked_exit(thread: ThreadNode, graph: WaitGraph) -> Label | None:
    main, dead_end = _exiting_behind(thread, graph), kept_exit(thread, graph)
    if main is None or dead_end is None:
        return None
    label = _exit_blocked(main, [thread])
    if dead_end.hope:
        label.evidence.append("it works between sleeps, which may be what the program is for")
    return label


def _works_periodically(thread: ThreadNode) -> bool:
    """Return whether the thread sleeps between rounds of work that is meant to go on.

    A loop that tests a flag was meant to be stopped, and one that only sleeps has no work.
    """
    if thread.innermost_loop is None or not idling.is_sleeping(thread):
        return False
    loop = thread.innermost_loop[1]
    return loop.kind == "for" or (loop.endless and not loop.only_waits)


def _exit_blocked(main: ThreadNode, keepers: Sequence[ThreadNode]) -> Label:
    error, who = main.process.exception, wording.subject([main])
    ended = f"raised {error}" if error else "is exiting"
    keeper = keepers[0]
    if keeper is main:
        what, advice = "an exit handler", "make the handler return, or give its wait a timeout"
        if library := libraries.library_of(main):
            what, advice = f"an exit handler of {library.partition(' ')[0]}", _close_first(library)
    elif keeper.process is main.process:
        what = str(wording.subject(keepers, with_owner=False))
        advice = "stop that thread in a `finally`, or start it with daemon=True"
        if libraries.is_helper(keeper) and (library := libraries.library_of(keeper)):
            advice = _close_first(library)
        elif keeper.stack.has(known.EXECUTOR_THREAD):
            advice = "make that task return: Python waits at exit for every thread of an executor"
    else:
        what = str(wording.subject(keepers, with_owner=False))
        advice = "end that child in a `finally`, or start it with daemon=True"
        if not known.has_own_code(keeper.user_frames) and (library := libraries.library_of(keeper)):
            advice = _close_first(library)
    return Label(
        "exit-blocked",
        f"{who} {ended}, but {what} keeps it alive",
        evidence=["the traceback is in its log; that error is the first thing to fix"]
        * bool(error),
        help=[advice],
    )


def _close_first(library: str) -> str:
    return f"close or shut down what you opened with {library} before the program ends"


def exit_wait(thread: ThreadNode) -> Wait | None:
    if not (is_exiting(thread) and thread.is_in(THREADS_SHUTDOWN)) or thread.is_in(
        known.THREAD_JOIN
    ):
        return None
    keepers = [o for o in thread.all_siblings if o.frames and not o.record.is_daemon]
    return Wait(keepers, "its threads, to exit", is_demanding=False) if keepers else None


def explain_exit_cycle(cycle: Cycle, graph: WaitGraph) -> Label | None:
    main = next(filter(is_exiting, cycle.threads), None)
    return _exit_blocked(main, cycle.culprits) if main and cycle.is_local else None
