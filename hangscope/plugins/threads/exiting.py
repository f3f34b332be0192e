"""A program that is over, in a process that cannot end."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain

from hangscope import frames as known
from hangscope.analyzers import context, idling, wording
from hangscope.analyzers.cause import Cause
from hangscope.analyzers.exits import THREADS_SHUTDOWN, is_exiting
from hangscope.analyzers.graph import Cycle, WaitGraph
from hangscope.analyzers.motion import Motion
from hangscope.analyzers.node import Wait
from hangscope.analyzers.thread import ThreadNode


def _exiting_behind(thread: ThreadNode, graph: WaitGraph) -> ThreadNode | None:
    """The nearest process that waits for `thread` to be able to exit, within one rank."""
    return next(filter(is_exiting, chain([thread], graph.nearby_waiters(thread))), None)


def explain_failed_exit(thread: ThreadNode, graph: WaitGraph) -> Cause | None:
    """Where the program raised, or ranks wait for it, what its threads do no longer matters."""
    main = _exiting_behind(thread, graph)
    if main is None or not thread.is_alive:
        return None
    is_awaited = context.waiting_meeting(main, graph)[0] is not None
    has_raised = main.process.exception is not None
    if not (is_awaited or has_raised) or thread.ends_soon:
        return None
    if thread.motion.is_work and not (is_awaited and has_raised):
        return None
    return exit_blocked(main, [thread], is_sure=not thread.motion.is_work)


def explain_blocked_exit(thread: ThreadNode, graph: WaitGraph) -> Cause | None:
    """A program may well leave its work to threads, so here they must be doing none."""
    main = _exiting_behind(thread, graph)
    is_still = thread.motion is Motion.BLOCKED or (
        thread.motion is Motion.POLLING and not thread.has_moved
    )
    if main is None or not is_still or thread.ends_soon or idling.is_serving(thread):
        return None
    if _works_periodically(thread) and not thread.job.ranks:
        cause = exit_blocked(main, [thread], is_sure=False)
        cause.status = "inconclusive"
        cause.evidence.append("it works between sleeps, which may be what the program is for")
        return cause
    return exit_blocked(
        main, [thread], is_sure=thread.motion is Motion.BLOCKED and context.is_lasting(thread)
    )


def _works_periodically(thread: ThreadNode) -> bool:
    """A loop that tests a flag was meant to be stopped, and one that only sleeps has no work."""
    if thread.innermost_loop is None or not idling.is_sleeping(thread):
        return False
    loop = thread.innermost_loop[1]
    return loop.kind == "for" or (loop.endless and not loop.only_waits)


def exit_blocked(main: ThreadNode, keepers: Sequence[ThreadNode], *, is_sure: bool) -> Cause:
    error, who = main.process.exception, wording.subject([main])
    ended = f"raised {error}" if error else "is exiting"
    keeper = keepers[0]
    if keeper is main:
        what, advice = "an exit handler", "make the handler return, or give its wait a timeout"
    elif keeper.process is main.process:
        what = str(wording.subject(keepers, with_owner=False))
        advice = "stop that thread in a `finally`, or start it with daemon=True"
    else:
        what = str(wording.subject(keepers, with_owner=False))
        advice = "end that child in a `finally`, or start it with daemon=True"
    return Cause(
        "exit-blocked",
        "likely" if is_sure else "possible",
        keepers,
        lambda *_: f"{who} {ended}, but {what} keeps it alive",
        evidence=["the traceback is in its log; that error is the first thing to fix"]
        * bool(error),
        help=[advice],
    )


def exit_wait(thread: ThreadNode) -> Wait | None:
    if not (is_exiting(thread) and thread.is_in(THREADS_SHUTDOWN)) or thread.is_in(
        known.THREAD_JOIN
    ):
        return None
    keepers = [o for o in thread.all_siblings if o.frames and not o.record.is_daemon]
    return Wait(keepers, "its threads, to exit", is_demanding=False) if keepers else None


def explain_exit_cycle(cycle: Cycle, graph: WaitGraph) -> Cause | None:
    main = next(filter(is_exiting, cycle.threads), None)
    if main is None or not (cycle.is_local and cycle.is_closed):
        return None
    keepers = [target for target in graph.targets(main) if isinstance(target, ThreadNode)]
    return exit_blocked(main, keepers or [main], is_sure=True)
