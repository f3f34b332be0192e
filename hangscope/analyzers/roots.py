"""The roots of a solved graph: the places where the waiting ends, and who stands at each."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from hangscope.analyzers import claims
from hangscope.analyzers.claims import Need
from hangscope.analyzers.graph import Cycle, Meeting, MissingRank, WaitGraph
from hangscope.analyzers.liveness import Basis, State
from hangscope.analyzers.node import Node, Wait
from hangscope.analyzers.obstacle import Obstacle, Weight
from hangscope.analyzers.solver import Solution
from hangscope.analyzers.thread import GONE, HALTED, ThreadNode
from hangscope.analyzers.wording import Suspect


@dataclass(eq=False)
class Root:
    place: Node | Cycle
    state: State
    culprits: Sequence[Suspect]
    weight: Weight = Weight.SEEN
    hope: Node | None = None  # another node, which may yet end the wait

    @property
    def nodes(self) -> list[Node]:
        """Those at which its chain of waits ends."""
        place = self.place
        return [*self.culprits, *([] if isinstance(place, Cycle) else [place])]


def find_roots(solution: Solution) -> list[Root]:
    """Return the roots with the heaviest evidence."""
    graph = solution.graph
    cycles = (cycle for cycle in graph.cycles if graph.obstacles_of.keys().isdisjoint(cycle.nodes))
    found = [
        *(_of_cycle(cycle, solution) for cycle in cycles),
        *(_of_end(end, solution) for end in solution.ends),
    ]
    roots = list(filter(None, found)) or list(_still_threads(solution))
    heaviest = min((root.weight for root in roots), default=None)
    return [root for root in roots if root.weight is heaviest]


def _of_cycle(cycle: Cycle, solution: Solution) -> Root | None:
    strict, waits = solution.strict, solution.graph.waits
    if not cycle.is_closed or any(t.ends_soon and waits[t].is_timed for t in cycle.culprits):
        return None
    states = {thread: strict.state(thread) for thread in cycle.culprits}
    if all(state in (State.ADVANCING, State.IDLE) for state in states.values()):
        return None
    weight = Weight.SUSPECTED if cycle.basis is Basis.GUESSED else Weight.SEEN
    if State.STUCK in states.values():
        return Root(cycle, State.STUCK, cycle.culprits, weight)
    return Root(cycle, State.UNKNOWN, cycle.culprits, weight, strict.source(cycle.culprits[0]))


def _of_end(end: Node, solution: Solution) -> Root | None:
    if isinstance(end, Obstacle):
        states = {solution.strict.state(suspect) for suspect in end.suspects}
        is_refuted = end.state is State.STUCK and end.basis is Basis.GUESSED
        if is_refuted and states == {State.ADVANCING}:
            return None
        return Root(end, end.state, end.suspects, end.weight)
    if isinstance(end, Meeting):
        return _of_meeting(end, solution)
    if isinstance(end, MissingRank):
        return _of_departed(end, solution) if end.has_exited else None
    if isinstance(end, ThreadNode):
        return _of_thread(end, solution)
    waiters = _threads(solution.graph.waiters.get(end, ()))
    is_stuck = any(solution.strict.state(waiter) is State.STUCK for waiter in waiters)
    return Root(end, State.STUCK, waiters) if is_stuck else None


def _of_meeting(meeting: Meeting, solution: Solution) -> Root | None:
    """It lacks nobody, and still does not end."""
    strict, graph = solution.strict, solution.graph
    if all(strict.state(member) in (State.ADVANCING, State.IDLE) for member in meeting.calls):
        return None
    is_awaited = any(graph.waiters.get(member) for member in meeting.calls)
    if not (meeting.is_whole or (is_awaited and not meeting.first.is_recorded)):
        return None
    return Root(meeting, strict.state(meeting), [], Weight.WAITED)


def _of_departed(gone: Suspect, solution: Solution) -> Root | None:
    """What has ended matters only while somebody waits for it."""
    waiters = solution.graph.waiters.get(gone, ())
    lasting = [w for w in waiters if not (isinstance(w, ThreadNode) and w.ends_soon)]
    if all(solution.strict.state(waiter) is State.ADVANCING for waiter in lasting):
        return None
    return Root(gone, State.STUCK, [gone])


def _of_thread(thread: ThreadNode, solution: Solution) -> Root | None:
    state, source = solution.strict.state(thread), solution.strict.source(thread)
    if state is State.FAILED or thread.process.state in HALTED:
        return Root(thread, state, [thread])
    if not thread.is_alive:
        is_lost = thread.process.state in GONE or thread.record.task
        return _of_departed(thread, solution) if is_lost else None
    claim = solution.claims.get(thread)
    is_pressed = claim is not None and claim.need >= Need.TURN and claims.is_legible(thread)
    weight = Weight.COUNTED if thread.is_recorded and not thread.frames else Weight.SEEN
    if solution.strict.own[thread] is not State.STUCK:
        is_served = solution.strict.own[thread] is State.ADVANCING
        is_coming = claim and (claims.is_on_its_way(thread, claim) or is_served)
        if not (is_pressed and is_coming):
            return None
        state = State.UNKNOWN if thread.may_be_livelocked else State.ADVANCING
        return Root(thread, state, [thread], weight)
    is_owing = claim is not None and claims.is_legible(thread)
    if claim and claim.need is Need.ANSWER:
        is_owing &= bool(thread.user_frames) and claims.is_lasting(thread)
    if not (is_owing or thread in solution.dead_ends):
        return None
    if state is State.ADVANCING and isinstance(source, ThreadNode) and not is_pressed:
        return None
    return Root(thread, State.UNKNOWN if state is State.IDLE else state, [thread], weight, source)


def _still_threads(solution: Solution) -> Iterator[Root]:
    """Where nothing more telling is found, the threads at which the stuck ones' waits end."""
    job, graph, strict = solution.job, solution.graph, solution.strict

    def stuck_wait(node: Node) -> Wait | None:
        return graph.wait_of(node) if strict.state(node) is State.STUCK else None

    needed = (*solution.main_threads, *job.pending_work)
    stuck = WaitGraph((t for t in needed if strict.state(t) is State.STUCK), stuck_wait)
    for end in _threads(stuck.ends()):
        if strict.state(end) is State.STUCK and end.is_alive and end.frames:
            yield Root(end, State.STUCK, [end], Weight.VAGUE)


def _threads(nodes: Sequence[Node]) -> list[ThreadNode]:
    return [node for node in nodes if isinstance(node, ThreadNode)]
