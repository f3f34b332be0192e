"""The wait graph: who waits for whom, and where the waiting ends."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import filterfalse

from hangscope.analyzers import idling
from hangscope.analyzers.calls import DEVICE, Call
from hangscope.analyzers.exits import is_exiting
from hangscope.analyzers.job import Job
from hangscope.analyzers.liveness import Basis, Kind, State
from hangscope.analyzers.node import Node, Wait
from hangscope.analyzers.obstacle import Obstacle
from hangscope.analyzers.thread import ThreadNode
from hangscope.model.capture import PeerActivity
from hangscope.model.ranks import RankSet


@dataclass(eq=False)
class Meeting(Node):
    """The ranks inside one operation. Waiting through it keeps the graph linear in ranks."""

    calls: dict[ThreadNode, Call]

    @property
    def first(self) -> ThreadNode:
        return next(iter(self.calls))

    @property
    def call(self) -> Call:
        return next(iter(self.calls.values()))

    @property
    def is_transferring(self) -> bool:
        return self.call.is_transferring(self.calls)

    @cached_property
    def basis(self) -> Basis:
        """How surely its members are known to be in this very operation."""
        return max(call.basis(thread) for thread, call in self.calls.items())

    @property
    def is_whole(self) -> bool:
        """Whether those in it are known to be all that take part."""
        group = self.call.group
        if self.first.is_recorded:
            return len(self.calls) > 1 and not group.has_unknown_members
        return self.call.operation != DEVICE or len(self.calls) == len(group.ranks)

    def own_state(self, wait: Wait | None) -> State:
        if wait and wait.on:
            return State.STUCK
        if self.is_transferring:
            return State.ADVANCING
        may_end = any(call.may_end_unseen(thread) for thread, call in self.calls.items())
        return State.UNKNOWN if may_end else State.STUCK


@dataclass(frozen=True)
class MissingRank(Node):
    """A rank of which the capture has no process."""

    rank: int
    has_exited: bool
    others: RankSet | None = None  # for which it stands too, where too many are unseen to list

    def own_state(self, wait: Wait | None) -> State:
        return State.STUCK if self.has_exited else State.UNKNOWN


@dataclass(frozen=True)
class Outside(Node):
    """Something beyond the job that may end a wait, such as another program on its host."""

    name: str
    activity: PeerActivity

    def own_state(self, wait: Wait | None) -> State:
        known = {"working": State.ADVANCING, "still": State.STUCK}
        return known.get(self.activity, State.UNKNOWN)


@dataclass(frozen=True)
class DeadEnd:
    """A thread's wait for something that no node will give: a silent peer, or a lost thread."""

    basis: Basis  # how surely nobody will
    hope: Outside | None = None  # what might all the same
    is_closed: bool = False  # no passing of time can change it


def rank_node(job: Job, rank: int) -> ThreadNode | MissingRank:
    return job.main(job.ranks[rank]) if rank in job.ranks else MissingRank(rank, rank in job.exited)


class WaitGraph:
    """All that can be reached from `starts` by asking what each node waits for."""

    def __init__(self, starts: Iterable[Node], wait_of: Callable[[Node], Wait | None]) -> None:
        self.wait_of = cache(wait_of)  # of any node, in the graph or not
        self.waits: dict[Node, Wait] = {}
        self.waiters: dict[Node, list[Node]] = defaultdict(list)
        self.obstacles_of: dict[Node, list[Node]] = {}
        self.nodes = list(dict.fromkeys(starts))
        self._seen = seen = set(self.nodes)
        for node in self.nodes:
            if (wait := self.wait_of(node)) is None:
                continue
            self.waits[node] = wait
            for target in wait.on:
                self.waiters[target].append(node)
                if target not in seen:
                    seen.add(target)
                    self.nodes.append(target)

    def add_obstacles(self, obstacles: Iterable[Obstacle]) -> None:
        """Add obstacles as ends of the graph. A node that one holds up keeps its wait, but is no
        root.
        """
        for obstacle in obstacles:
            self.nodes.append(obstacle)
            self._seen.add(obstacle)
            for node in filter(self._seen.__contains__, obstacle.holds_up):
                self.obstacles_of.setdefault(node, []).append(obstacle)
                self.waiters[obstacle].append(node)

    def __contains__(self, node: Node) -> bool:
        return node in self._seen

    def meeting_of(self, node: Node) -> Meeting | None:
        targets = self.targets(node)
        return targets[0] if targets and isinstance(targets[0], Meeting) else None

    def targets(self, node: Node) -> Sequence[Node]:
        return self.waits[node].on if node in self.waits else ()

    @cached_property
    def meetings(self) -> list[Meeting]:
        return [node for node in self.nodes if isinstance(node, Meeting)]

    def ends(self) -> list[Node]:
        """The nodes that wait for nothing."""
        return [node for node in self.nodes if not self.targets(node)]

    def ends_behind(self, start: Node) -> list[Node]:
        return WaitGraph([start], self.wait_of).ends()

    def behind(self, roots: Iterable[Node]) -> Iterator[list[Node]]:
        """Everything that waits for `roots`, layer by layer, nearest first."""
        layer = list(roots)
        seen = set(layer)
        while layer:
            found = dict.fromkeys(w for node in layer for w in self.waiters.get(node, ()))
            layer = [node for node in found if node not in seen]
            seen.update(layer)
            if layer:
                yield layer

    def threads_behind(self, root: Node) -> Iterator[ThreadNode]:
        return (
            node for layer in self.behind([root]) for node in layer if isinstance(node, ThreadNode)
        )

    def nearby_waiters(self, root: Node) -> Iterator[ThreadNode]:
        """The threads that wait for it without a meeting in between, nearest first."""
        found, seen = [root], {root}
        for node in found:
            for waiter in self.waiters.get(node, ()):
                if isinstance(waiter, ThreadNode) and waiter not in seen:
                    seen.add(waiter)
                    found.append(waiter)
                    yield waiter

    @cached_property
    def cycles(self) -> list[Cycle]:
        return [Cycle(nodes, self) for nodes in self._components()]

    def _components(self) -> Iterator[list[Node]]:
        """The strongly connected components (Kosaraju), without recursion: chains get long."""
        finished: list[Node] = []
        seen: set[Node] = set()
        for start in self.nodes:
            path = [] if start in seen else [(start, iter(self.targets(start)))]
            seen.add(start)
            while path:
                node, targets = path[-1]
                if (target := next(filterfalse(seen.__contains__, targets), None)) is None:
                    finished.append(node)
                    path.pop()
                else:
                    seen.add(target)
                    path.append((target, iter(self.targets(target))))
        for start in reversed(finished):
            component = [start] if start in seen else []
            seen.discard(start)
            for node in component:
                for waiter in self.waiters.get(node, ()):
                    if waiter in seen:
                        seen.discard(waiter)
                        component.append(waiter)
            if len(component) > 1 or (component and start in self.targets(start)):
                yield component


class Cycle:
    """Nodes that wait for each other."""

    def __init__(self, nodes: list[Node], graph: WaitGraph) -> None:
        self.nodes, self._graph = nodes, graph
        self.threads = [node for node in nodes if isinstance(node, ThreadNode)]
        self.meetings = [node for node in nodes if isinstance(node, Meeting)]
        self._inside = set(nodes)
        self._by_kind = {graph.waits[thread].kind: thread for thread in self.threads}

    def waiting_for(self, kind: Kind) -> ThreadNode | None:
        return self._by_kind.get(kind)

    @cached_property
    def exits(self) -> list[Node]:
        """The nodes outside the cycle that its members wait for."""
        targets = (target for node in self.nodes for target in self._graph.targets(node))
        return [target for target in targets if target not in self._inside]

    @cached_property
    def is_closed(self) -> bool:
        """Whether it has no way out.

        Of several that a thread may wait for, one outside could still end its wait. And ranks
        behind a late one are spread over operations, and only seem to wait for each other.
        """
        if not self.is_local:
            return not self.exits
        return all(self._inside.issuperset(self._graph.targets(thread)) for thread in self.threads)

    @cached_property
    def basis(self) -> Basis:
        """How surely the cycle is known, which is as surely as its weakest wait."""
        waits = [self._graph.waits[thread] for thread in self.threads]
        if any(wait.is_timed or wait.basis is Basis.GUESSED for wait in waits):
            return Basis.GUESSED
        is_exact = all(wait.is_exact for wait in waits)
        is_exact &= all(self._graph.waits[meeting].is_certain for meeting in self.meetings)
        known = (meeting.basis for meeting in self.meetings if not self.is_local)
        return max([Basis.READ if is_exact else Basis.INFERRED, *known])

    @cached_property
    def is_local(self) -> bool:
        """Whether it runs through a lock, pipe or join, and not only through collectives."""
        exiting = (thread for thread in self.threads if is_exiting(thread))
        is_ordinary = not all(meeting.call.may_run_at_exit for meeting in self.meetings)
        return any(self._by_kind) or not self.meetings or (is_ordinary and any(exiting))

    @cached_property
    def members(self) -> list[ThreadNode]:
        """The cycle's threads, except those that wait in a collective and hold none of its locks.

        Those are victims of whoever brought a lock into the cycle.
        """
        graph, locks = self._graph, (Kind.LOCK, Kind.FILE_LOCK)
        holders = {
            t for a in self.threads if graph.waits[a].kind in locks for t in graph.targets(a)
        }
        members = (a for a in self.threads if a in holders or not graph.meeting_of(a))
        return sorted(members, key=lambda a: (a.rank or 0, a.process.pid, a.record.tid))

    @cached_property
    def culprits(self) -> list[ThreadNode]:
        """The threads to blame: those that keep a shared resource, such as the GIL, or else all."""
        graph = self._graph

        def kept_from(thread: ThreadNode) -> list[ThreadNode]:
            return [other for other in self.threads if other in graph.targets(thread)]

        if not self.is_local:
            return sorted(self.threads, key=lambda thread: thread.rank or 0)
        needs_loop = not self.meetings and {Kind.LOOP, Kind.ANSWER} & self._by_kind.keys()
        if needs_loop and (blockers := list(filter(idling.holds_up_its_loop, self.threads))):
            return blockers
        if waiter := self.waiting_for(Kind.ORDER) or self.waiting_for(Kind.GIL):
            return kept_from(waiter)
        if writers := [t for t in self.threads if graph.waits[t].kind is Kind.FULL_PIPE]:
            youngest = min(writers, key=lambda thread: thread.process.age)
            writer = next((w for w in writers if not set(kept_from(w)) & set(writers)), youngest)
            return [*kept_from(writer), writer]
        exiting = next(filter(is_exiting, self.threads), None)
        if exiting and not self.waiting_for(Kind.FILE_LOCK):
            return kept_from(exiting) or [exiting]
        return self.members
