"""The liveness of a job's nodes, and what follows from it for a verdict and for ending the job."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from hangscope.analyzers import idling, initial_state, releasers, wording
from hangscope.analyzers.activity import activity_of
from hangscope.analyzers.graph import Outside, WaitGraph
from hangscope.analyzers.job import Job
from hangscope.analyzers.liveness import Kind, Liveness, State
from hangscope.analyzers.node import Node, Wait
from hangscope.analyzers.thread import GONE, ThreadNode

if TYPE_CHECKING:
    from hangscope.analyzers.cause import Cause

_UNPROVEN = "a hang is only possible; --kill-after ends such a job too"


def solve(
    graph: WaitGraph,
    starts: Iterable[Node],
    blamed: Collection[Node] = (),
    *,
    is_wide: bool = False,
) -> Liveness[Node]:
    """Rules have found that the `blamed` will not go on by themselves.

    With `is_wide`, every chance counts, as it must before a job is ended.
    """

    def own_state(node: Node) -> State:
        wait = graph.wait_of(node)
        state = State.STUCK if node in blamed else node.own_state(wait)
        # A collective's timeout only turns the hang into a crash, and a task's needs its loop.
        is_futile = graph.meeting_of(node) or (wait and wait.kind is Kind.LOOP)
        may_wake = is_wide and state is State.STUCK and not is_futile
        is_waking = may_wake and isinstance(node, ThreadNode) and initial_state.is_yet_to_wake(node)
        return State.UNKNOWN if is_waking else state

    def waits_of(node: Node) -> Iterator[Wait | None]:
        yield (wait := graph.wait_of(node))
        if isinstance(node, ThreadNode):
            yield from releasers.nearby_releasers(node, wait)
            yield from releasers.distant_releasers(node, wait) if is_wide else ()

    return Liveness(starts, own_state, lambda node: filter(None, waits_of(node)))


def living_main_threads(job: Job) -> list[ThreadNode]:
    return [main for main in job.main_threads if main.process.state not in GONE]


def weigh(causes: Sequence[Cause], graph: WaitGraph) -> list[Cause]:
    """A cause is a hang only if its culprits are stuck."""
    hangs = [cause for cause in causes if cause.status == "hang"]
    culprits = {c for cause in hangs for c in _own_waiters(cause, graph)}
    blamed = {node for cause in hangs for node in (*cause.culprits, *cause.roots)}
    liveness = solve(graph, culprits, blamed)

    def weighed(cause: Cause) -> Cause | None:
        waiters = _own_waiters(cause, graph) if cause.status == "hang" else []
        sources = [liveness.source(waiter) for waiter in waiters]
        if not sources or not all(sources) or sources[0] is None:
            return cause
        is_served = all(liveness.state(waiter) is State.ADVANCING for waiter in waiters)
        if is_served and isinstance(sources[0], ThreadNode) and not graph.meetings:
            return None
        return replace(
            cause,
            status="slow" if is_served else "inconclusive",
            confidence="possible",
            evidence=[_hope(sources[0]), *cause.evidence],
        )

    return list(filter(None, map(weighed, causes)))


def _own_waiters(cause: Cause, graph: WaitGraph) -> list[ThreadNode]:
    """Ranks that disagree on a collective do so whatever else goes on."""
    threads = [suspect for suspect in cause.culprits if isinstance(suspect, ThreadNode)]
    return [thread for thread in threads if not thread.is_recorded and not graph.meeting_of(thread)]


def _hope(source: Node) -> str:
    if isinstance(source, ThreadNode):
        who, doing = wording.subject([source]), activity_of(source)
        if source.wakes_in and source.wakes_in >= 1 and not source.motion.is_work:
            doing = f"due to wake within {wording.duration(source.wakes_in)}"
        return f"{who} may yet end the wait, and is {doing}"
    if isinstance(source, Outside) and source.activity != "unknown":
        doing = "at work" if source.activity == "working" else "in a short sleep"
        return f"{source.name} may yet end the wait, and is {doing}"
    name = source.name if isinstance(source, Outside) else "another rank"
    return f"{name} may yet end the wait"


def reason_not_to_kill(job: Job, graph: WaitGraph, causes: Sequence[Cause]) -> str | None:
    """Why a job that seems to hang is not to be ended, if there is any reason."""
    hangs = [cause for cause in causes if cause.status == "hang"]
    blamed = {node for cause in hangs for node in (*cause.culprits, *cause.roots)}
    main_threads = [
        *living_main_threads(job),
        *(thread for thread in job.pending_work if not thread.record.is_request),
    ]
    liveness = solve(graph, [*main_threads, *blamed], blamed, is_wide=True)
    doubt = _UNPROVEN if all(cause.confidence == "possible" for cause in hangs) else None
    if any(liveness.state(main) is State.STUCK for main in main_threads):
        return doubt
    # A server or a loop that only keeps its process alive does not make up for a deadlock.
    is_resting = all(
        idling.is_serving(main) or idling.only_stays_alive(main) for main in main_threads
    )
    if is_resting and any(liveness.state(node) is State.STUCK for node in blamed):
        return doubt
    sources = filter(None, map(liveness.source, [*blamed, *main_threads]))
    source = next(sources, None)
    if isinstance(source, ThreadNode) and source in main_threads:
        return f"{wording.subject([source]).is_} {activity_of(source)}, and may go on"
    return _hope(source) if source else doubt
