"""Who can go on: one fixpoint over nodes and their waits. It knows nothing of what they are."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from enum import Enum, IntEnum, auto
from functools import cached_property
from typing import Generic, TypeVar

Node = TypeVar("Node", bound=Hashable)


class State(Enum):
    ADVANCING = auto()  # it moves, or its wait is one that advancing nodes will end
    IDLE = auto()  # it waits for new work, or does its rounds; that serves nobody who waits for it
    UNKNOWN = auto()  # the evidence settles none of the others
    STUCK = auto()  # nothing that could end its wait can itself go on
    FAILED = auto()  # it has ended in an error of its own


class Basis(IntEnum):
    """How something is known, such as the releasers of a wait. The surest comes first."""

    READ = auto()  # the wait, or what it is for, records them
    INFERRED = auto()  # their code can reach it
    GUESSED = auto()  # nothing rules them out; this proves neither health nor deadlock


class Kind(Enum):
    """The kinds of wait that some rule treats specially."""

    GIL = auto()
    LOCK = auto()
    FILE_LOCK = auto()
    FULL_PIPE = auto()
    MESSAGE = auto()
    POOL = auto()
    TASK = auto()  # of an executor that has no free thread
    FLAG = auto()  # that a library polls
    PLACE = auto()  # in a pool of connections or tokens
    LOOP = auto()  # an event loop that something keeps from turning
    ANSWER = auto()  # to a request or a remote call
    PLACEMENT = auto()  # of work that has nowhere to run yet
    ORDER = auto()  # of a worker that is needed, and has been given nothing to do


@dataclass
class Wait(Generic[Node]):
    """One way in which a node can come to go on."""

    on: Sequence[Node]
    reason: str = ""
    _: KW_ONLY
    basis: Basis = Basis.READ
    needs_all: bool = True  # as a collective does; a queue needs any one
    is_closed: bool = True  # nobody else can end it
    is_timed: bool = False
    is_demanding: bool = True  # it wants something of them; a join only lasts as long as they do
    is_withheld: bool = False  # they have what it wants, as a lock's holder has, and keep it
    kind: Kind | None = None  # with one, `on` may be empty: the wait is known, and not for whom

    @property
    def is_exact(self) -> bool:
        """Whether it cannot end without `on`."""
        return self.basis is Basis.READ and self.is_closed and not self.is_timed

    @property
    def is_certain(self) -> bool:
        """Whether it cannot end without each one of `on`."""
        return self.is_exact and (self.needs_all or len(self.on) == 1)


class Liveness(Generic[Node]):
    """The state of all that can be reached from `starts`, in time linear in nodes and waits.

    `own_state` is what a node's own samples show; STUCK, where it cannot go on by itself.
    """

    def __init__(
        self,
        starts: Iterable[Node],
        own_state: Callable[[Node], State],
        waits_of: Callable[[Node], Iterable[Wait[Node]]],
    ) -> None:
        self.own: dict[Node, State] = {node: own_state(node) for node in starts}
        self._waits: list[tuple[Node, Wait[Node], int]] = []  # with how many releasers it needs
        self._awaited_in: dict[Node, list[int]] = defaultdict(list)
        nodes = list(self.own)
        for node in nodes:
            for wait in waits_of(node) if self.own[node] is not State.ADVANCING else ():
                releasers = dict.fromkeys(wait.on)
                for releaser in releasers:
                    self._awaited_in[releaser].append(len(self._waits))
                    if releaser not in self.own:
                        self.own[releaser] = own_state(releaser)
                        nodes.append(releaser)
                self._waits.append((node, wait, len(releasers) if wait.needs_all else 1))

    def state(self, node: Node) -> State:
        if self.own.get(node) is State.FAILED:
            return State.FAILED
        if node in self._advancing:
            return State.ADVANCING
        if node in self._untroubled:
            return State.IDLE
        return State.UNKNOWN if node in self._hopeful else State.STUCK

    def source(self, node: Node) -> Node | None:
        """Return the node from which this one's state has spread, or None if it is stuck."""
        for reached in (self._advancing, self._untroubled, self._hopeful):
            if node in reached:
                return reached[node]
        return None

    @cached_property
    def _advancing(self) -> dict[Node, Node]:
        return self._spread(self._whose(State.ADVANCING), lambda w: w.basis is not Basis.GUESSED)

    @cached_property
    def _untroubled(self) -> dict[Node, Node]:
        seeds = self._whose(State.IDLE) | self._advancing
        return self._spread(seeds, lambda w: w.basis is not Basis.GUESSED and not w.is_demanding)

    @cached_property
    def _hopeful(self) -> dict[Node, Node]:
        return self._spread(self._untroubled | self._whose(State.UNKNOWN), lambda _: True)

    def _whose(self, state: State) -> dict[Node, Node]:
        return {node: node for node, own in self.own.items() if own is state}

    def _spread(
        self, seeds: dict[Node, Node], counts: Callable[[Wait[Node]], bool]
    ) -> dict[Node, Node]:
        """Return the seeds and every node that they can release in turn, each mapped to
        its seed.
        """
        reached, order = dict(seeds), list(seeds)
        lacking = [needed for _, _, needed in self._waits]
        for releaser in order:
            for index in self._awaited_in.get(releaser, ()):
                waiter, wait, _ = self._waits[index]
                lacking[index] -= 1
                if lacking[index] == 0 and waiter not in reached and counts(wait):
                    reached[waiter] = reached[releaser]
                    order.append(waiter)
        return reached
