"""The wait graph: who waits for whom, and where the waiting ends."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import filterfalse

from hangscope.analyzers.call import Call
from hangscope.analyzers.exits import is_exiting
from hangscope.analyzers.job import Job
from hangscope.analyzers.liveness import Kind, State
from hangscope.analyzers.node import Node, Wait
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

    def own_state(self, wait: Wait | None) -> State:
        is_full = not (wait and wait.on)
        return State.ADVANCING if is_full and self.is_transferring else State.STUCK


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


def rank_node(job: Job, rank: int) -> ThreadNode | MissingRank:
    return job.main(job.ranks[rank]) if rank in job.ranks else MissingRank(rank, rank in job.exited)


class WaitGraph:
    """All that can be reached from `starts` by asking what each node waits for."""

    def __init__(self, starts: Iterable[Node], wait_of: Callable[[Node], Wait | None]) -> None:
        self.wait_of = cache(wait_of)  # of any node, in the graph or not
        self.waits: dict[Node, Wait] = {}
        self.waiters: dict[Node, list[Node]] = defaultdict(list)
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

    def cycles(self) -> Iterator[list[Node]]:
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
        """What it waits for besides itself."""
        targets = (target for node in self.nodes for target in self._graph.targets(node))
        return [target for target in targets if target not in self._inside]

    @cached_property
    def is_closed(self) -> bool:
        """Of several that a thread may wait for, one outside could still end its wait."""
        return all(self._inside.issuperset(self._graph.targets(thread)) for thread in self.threads)

    @cached_property
    def is_certain(self) -> bool:
        return all(self._graph.waits[node].is_certain for node in self.nodes)

    @cached_property
    def is_local(self) -> bool:
        """Whether it runs through a lock, pipe or join, and not only through collectives."""
        # A call that has rules of its own may be an exit handler's, as a last barrier is.
        exiting = (thread for thread in self.threads if is_exiting(thread))
        is_ordinary = not all(meeting.call.has_own_rules for meeting in self.meetings)
        return any(self._by_kind) or not self.meetings or (is_ordinary and any(exiting))

    @cached_property
    def members(self) -> list[ThreadNode]:
        """Those who merely wait in a collective are victims of whoever brought a lock into it."""
        graph, locks = self._graph, (Kind.LOCK, Kind.FILE_LOCK)
        holders = {
            t for a in self.threads if graph.waits[a].kind in locks for t in graph.targets(a)
        }
        members = (a for a in self.threads if a in holders or not graph.meeting_of(a))
        return sorted(members, key=lambda a: (a.rank or 0, a.process.pid, a.record.tid))
