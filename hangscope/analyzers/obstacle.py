"""What can hold a job up besides its own threads, and how much the evidence of it weighs."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import KW_ONLY, dataclass
from enum import IntEnum, auto
from typing import TYPE_CHECKING

from hangscope.analyzers.liveness import Basis, State
from hangscope.analyzers.node import Node, Wait

if TYPE_CHECKING:
    from hangscope.analyzers.label import Label
    from hangscope.analyzers.wording import Suspect


class Weight(IntEnum):
    """How directly evidence shows a cause. Lighter roots are taken to follow from heavier ones.

    A message seldom says whom it held up, so edges alone cannot tell a cause from its echo.
    """

    SETUP = auto()  # the job cannot work as it was started, whatever its threads show
    SEEN = auto()  # a culprit is seen where it stands
    TOLD = auto()  # a message names the fault itself
    COUNTED = auto()  # counters set somebody apart
    SUSPECTED = auto()  # somebody is silent, or differs in a way that may be harmless
    HINTED = auto()  # a message names a kind of fault, and nobody in particular
    WAITED = auto()  # ranks wait in an operation, and nothing shows for whom
    SYMPTOM = auto()  # something timed out or failed, and does not say why
    ECHO = auto()  # something failed because something else had
    VAGUE = auto()  # something stands still, and no more is known


@dataclass(eq=False)
class Obstacle(Node):
    """A device, link, host, disagreement or logged error, as a node of the wait graph.

    A STUCK one lets nobody pass, and a FAILED one has ended the job. An ADVANCING one only
    delays. An IDLE one shows that the waits for it were passing ones, and is no finding.
    """

    state: State
    basis: Basis
    label: Label  # what it is called, unless a rule says more
    suspects: Sequence[Suspect] = ()  # whose it is
    _: KW_ONLY
    holds_up: Collection[Node] = ()
    weight: Weight = Weight.SEEN

    def own_state(self, wait: Wait | None) -> State:
        return self.state
