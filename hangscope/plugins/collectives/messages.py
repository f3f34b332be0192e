"""What a log proves of a job without saying which rank is to blame."""

from __future__ import annotations

from collections.abc import Iterator

from hangscope.analyzers.graph import WaitGraph
from hangscope.analyzers.job import Job
from hangscope.analyzers.liveness import Basis, State
from hangscope.analyzers.log_rules import LogRule
from hangscope.analyzers.obstacle import Obstacle, Weight

_SIZES_DIFFER = LogRule(
    "sizes differ",
    Weight.TOLD,
    "collective-mismatch",
    State.FAILED,
    Basis.INFERRED,
    "a rank was sent more than it expected: the ranks pass tensors of different sizes",
    "pass tensors of one size and dtype on every rank; TORCH_DISTRIBUTED_DEBUG=DETAIL names them",
)
_TIMED_OUT = LogRule(
    "timeout",
    Weight.SYMPTOM,
    "rank-absent",
    State.STUCK,
    Basis.GUESSED,
    "a collective timed out, and the log does not say which rank it waited for",
    "pass the logs of all ranks, each with its rank in its name or before its lines",
)
LOG_RULES = [
    _TIMED_OUT,
    _TIMED_OUT._replace(kind="gave up"),
    LogRule(
        "garbled",
        Weight.TOLD,
        "collective-mismatch",
        State.FAILED,
        Basis.INFERRED,
        "a collective of objects received nonsense, as when other ranks are in another collective",
        "make the same collectives on every rank; TORCH_DISTRIBUTED_DEBUG=DETAIL names the odd one",
    ),
    LogRule(
        "disagreed",
        Weight.HINTED,
        "collective-mismatch",
        State.FAILED,
        Basis.INFERRED,
        "the ranks compared their models or tensors, and found that they differ",
        "build the same model, and run the same modules on tensors of one shape, on every rank",
    ),
    LogRule(
        "aborted",
        Weight.HINTED,
        "rank-exited",
        State.FAILED,
        Basis.INFERRED,
        "a rank died of a {exception}, and the log does not say which",
        "fix that error; the timeouts of other ranks follow from it",
    ),
    LogRule(
        "not met",
        Weight.SYMPTOM,
        "rendezvous-incomplete",
        State.STUCK,
        Basis.INFERRED,
        "the ranks did not all meet, and those that came gave up",
        "start as many ranks as the world size says, all with one MASTER_ADDR and MASTER_PORT",
    ),
    LogRule(
        "watchdog stuck",
        Weight.SYMPTOM,
        "collective-stalled",
        State.STUCK,
        Basis.GUESSED,
        "NCCL's watchdog was stuck, as it is behind a CUDA call or a held GIL",
        "look for a CUDA call that does not return, and for native code that blocks with the GIL",
    ),
    LogRule(
        "peer lost",
        Weight.ECHO,
        "rank-exited",
        State.FAILED,
        Basis.GUESSED,
        "a rank lost a peer, and the log does not say which",
        "look for the rank that ended first, in the logs of all hosts",
    ),
    LogRule(
        "peer failed",
        Weight.ECHO,
        "rank-exited",
        State.FAILED,
        Basis.INFERRED,
        "a checkpoint failed on other ranks, which the error lists",
        "see the logs of those ranks",
    ),
]


def unequal_sizes(job: Job, graph: WaitGraph) -> Iterator[Obstacle]:
    """Yield an obstacle for a logged size mismatch, blaming no rank.

    The rank that aborts is the receiver, which need not be the odd one.
    """
    for event in job.events(_SIZES_DIFFER.kind)[:1]:
        yield _SIZES_DIFFER.obstacle(event, job, holds_up=graph.nodes.copy())
