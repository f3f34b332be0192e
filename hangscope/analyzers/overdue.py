"""A watched job that has stood still past its timeout, where no other rule says why."""

from __future__ import annotations

from collections.abc import Iterator

from hangscope.analyzers import context, idling, wording
from hangscope.analyzers.activity import activity_of
from hangscope.analyzers.cause import Cause
from hangscope.analyzers.graph import WaitGraph
from hangscope.analyzers.job import Job
from hangscope.analyzers.liveness import State
from hangscope.analyzers.outlook import living_main_threads, solve
from hangscope.analyzers.thread import ThreadNode


def explain_overdue(job: Job, graph: WaitGraph) -> Iterator[Cause]:
    """The user's timeout is what makes this a hang; `attach` has none, and cannot tell."""
    if not job.is_overdue or not (main_threads := living_main_threads(job)):
        return
    # Where workers only wait to be called, what is owed says whether the job stands still.
    main_threads = [
        main
        for main in (*main_threads, *job.pending_work)
        if not (job.pending_work and idling.is_serving(main))
    ]
    liveness = solve(graph, main_threads, is_wide=True)
    ends = [end for end in graph.ends() if not isinstance(end, ThreadNode) or end.is_alive]
    ends = [
        e
        for e in ends
        if not (job.pending_work and isinstance(e, ThreadNode) and idling.is_serving(e))
    ]
    stuck = [end for end in ends if isinstance(end, ThreadNode) and end.frames]
    if len(stuck) < len(ends) or any(
        liveness.state(main) is not State.STUCK for main in main_threads
    ):
        return
    assert job.incident
    silence = wording.duration(job.incident.silence)
    for thread in stuck:
        doing = activity_of(thread)
        yield Cause(
            "no-progress",
            "likely" if context.is_sealed(thread) else "possible",
            [thread],
            lambda culprits, _, doing=doing: (
                f"{culprits.has} made no progress for {silence}, "  # type: ignore[misc]
                f"and {culprits.verb('is', 'are')} {doing}"
            ),
            help=["if this wait is meant to be long, put it in `with hangscope.allow(seconds):`"],
        )
