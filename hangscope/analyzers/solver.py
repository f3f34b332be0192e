"""Solving the wait graph: which of its nodes can go on."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator
from functools import cached_property

from hangscope.analyzers import claims, idling, initial_state, releasers
from hangscope.analyzers.claims import Claim, Need
from hangscope.analyzers.graph import DeadEnd, Meeting, WaitGraph
from hangscope.analyzers.job import Job
from hangscope.analyzers.liveness import Basis, Kind, Liveness, State
from hangscope.analyzers.motion import Motion
from hangscope.analyzers.node import Node, Wait
from hangscope.analyzers.rules import Rules
from hangscope.analyzers.thread import GONE, ThreadNode
from hangscope.analyzers.waits import build_graph
from hangscope.model.capture import Capture

STILL_SECONDS = 1.4  # the least time for which a thread must stand still to count as stuck


def solve(capture: Capture, rules: Rules) -> Solution:
    """Solve a job as it has stood since it last made progress."""
    return Solution(period_of(capture, rules))


def period_of(capture: Capture, rules: Rules) -> Job:
    """Return the job over the last stretch in which it stood still, if it moved before that."""
    whole = Job(capture, rules)
    if whole.watched <= STILL_SECONDS or not _moves(whole):
        return whole
    periods = sorted({max(whole.watched * thirds / 3, STILL_SECONDS) for thirds in (0, 1, 2)})
    still = whole
    for period in periods:
        if _moves(job := Job(capture, rules, period)):
            break
        still = job
    if still is not whole:
        needed = (*whole.main_threads, *whole.pending_work)
        advanced = (t for t in needed if t.shows_progress or initial_state.is_served(t))
        still.advanced_before = {id(thread.record) for thread in advanced}
    return still


def _moves(job: Job) -> bool:
    """Return whether a main thread moved, or was woken from a wait that has no timeout."""
    return any(
        thread.motion is Motion.ADVANCING
        or (thread.motion is Motion.POLLING and thread.wakes_in is None and bool(thread.syscall))
        for thread in (*job.main_threads, *job.pending_work)
    )


class Solution:
    """The wait graph of a job, solved twice.

    The `strict` result counts only those on the host that could plausibly end a wait. The
    `permissive` one counts every chance, as it must before a job is ended.
    """

    def __init__(self, job: Job) -> None:
        self.job, self.graph = job, (graph := build_graph(job))
        self.main_threads = [t for t in job.main_threads if t.process.state not in GONE]
        self.ends = [end for end in graph.ends() if end not in graph.obstacles_of]
        threads = [end for end in self.ends if isinstance(end, ThreadNode) and not end.is_paused]
        self.claims = {end: claim for end in threads if (claim := claims.claim_on(end, graph))}
        self.dead_ends = {end: found for end in threads if (found := _dead_end(end, graph))}
        self._states: dict[Hashable, State] = {}

    @cached_property
    def strict(self) -> Liveness[Node]:
        return self.liveness(self.graph.nodes, is_permissive=False)

    @cached_property
    def permissive(self) -> Liveness[Node]:
        return self.liveness(self.graph.nodes, is_permissive=True)

    @cached_property
    def is_all_stuck(self) -> bool:
        """Whether every thread that owes progress is stuck, with every chance counted."""
        pending = self.job.pending_work
        # Where workers only wait to be called, the pending work says whether the job stands still.
        mains = (t for t in self.main_threads if not (pending and idling.is_serving(t)))
        return all(self.permissive.state(t) is State.STUCK for t in (*mains, *pending))

    def liveness(self, starts: Iterable[Node], *, is_permissive: bool) -> Liveness[Node]:
        """Solve all that can be reached from `starts`, which need not be in the graph."""

        def own_state(node: Node) -> State:
            state = self._own_state(node)
            return State.UNKNOWN if is_permissive and self._may_wake(node, state) else state

        return Liveness(
            starts, own_state, lambda node: filter(None, self._waits_of(node, is_permissive))
        )

    def _own_state(self, node: Node) -> State:
        graph = self.graph
        if node in graph.obstacles_of:
            return State.STUCK
        if not isinstance(node, ThreadNode):
            return node.own_state(graph.wait_of(node))
        if node.is_main and node.process.crash and not node.failed_in_communication:
            return State.FAILED
        if node in self.claims and claims.may_be_between_calls(node):
            return State.UNKNOWN
        if node in self.dead_ends or self._withholds(node, self.claims.get(node)):
            return State.STUCK
        if node.is_recorded and node.is_alive and not graph.targets(node):
            # A stack in a file shows where a thread was, and not that it stayed there.
            return State.ADVANCING if node.motion is Motion.ADVANCING else State.UNKNOWN
        meeting = graph.meeting_of(node)
        state = self._state_in(meeting, node) if meeting else node.own_state(graph.wait_of(node))
        return State.STUCK if state is State.IDLE and node in self._deadlocked else state

    def _state_in(self, meeting: Meeting, thread: ThreadNode) -> State:
        """Return a member's own state, which is worked out once for all that stand alike."""
        is_computing = bool(self.job.gpus) and thread.awaits_working_device
        wait = self.graph.wait_of(meeting)
        is_lacking = wait and wait.on and wait.is_certain and meeting.basis is not Basis.GUESSED
        if is_computing and is_lacking:
            return State.STUCK  # its device works through what came before, and cannot pass this
        kind = meeting, thread.stack, thread.motion, thread.syscall, is_computing
        if kind not in self._states:
            self._states[kind] = thread.own_state(self.graph.wait_of(thread))
        return self._states[kind]

    @cached_property
    def _deadlocked(self) -> set[Node]:
        """The nodes in closed cycles of locks or queues, which may otherwise look idle."""
        cycles = (cycle for cycle in self.graph.cycles if cycle.is_local and cycle.is_closed)
        return {node for cycle in cycles for node in cycle.nodes}

    def _withholds(self, thread: ThreadNode, claim: Claim | None) -> bool:
        """Return whether it keeps others waiting, which its resting or polling does not excuse."""
        if claim is None or claim.need is Need.ANSWER or not claims.is_legible(thread):
            return False
        return not (claims.may_meet(thread, claim) or initial_state.is_served(thread))

    def _may_wake(self, node: Node, state: State) -> bool:
        """Return whether a timeout may yet let a stuck thread go on."""
        if state is not State.STUCK or not isinstance(node, ThreadNode):
            return False
        wait = self.graph.wait_of(node)
        # A collective's timeout only turns the hang into a crash, and a task's needs its loop.
        is_futile = self.graph.meeting_of(node) or (wait and wait.kind is Kind.LOOP)
        return not is_futile and initial_state.is_yet_to_wake(node)

    def _waits_of(self, node: Node, is_permissive: bool) -> Iterator[Wait | None]:
        wait, obstacles = self.graph.wait_of(node), self.graph.obstacles_of.get(node)
        yield Wait(obstacles, is_demanding=False) if obstacles else wait
        if not isinstance(node, ThreadNode) or (obstacles and not is_permissive):
            return
        if (dead_end := self.dead_ends.get(node)) and dead_end.hope:
            yield Wait([dead_end.hope])
        yield from releasers.nearby_releasers(node, wait)
        yield from releasers.distant_releasers(node, wait) if is_permissive else ()


def _dead_end(thread: ThreadNode, graph: WaitGraph) -> DeadEnd | None:
    found = filter(None, [rule(thread, graph) for rule in thread.job.rules.dead_ends])
    return min(found, key=lambda end: (end.basis, end.hope is None), default=None)
