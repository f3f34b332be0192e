"""mpi4py's methods, as data."""

from __future__ import annotations

from hangscope.model.capture import Record
from hangscope.model.facts import FactKind

# By each method's name in lower case: its operation, and where its peer or root is an argument.
# A method that is not here is an operation of its own name.
OPERATIONS: dict[str, tuple[str, str, int]] = {
    "barrier": ("barrier", "", 0),
    "allreduce": ("all_reduce", "", 0),
    **dict.fromkeys(["allgather", "allgatherv"], ("all_gather", "", 0)),
    **dict.fromkeys(["alltoall", "alltoallv", "alltoallw"], ("all_to_all", "", 0)),
    **dict.fromkeys(["reduce_scatter", "reduce_scatter_block"], ("reduce_scatter", "", 0)),
    **dict.fromkeys(["scan", "exscan"], ("scan", "", 0)),
    **dict.fromkeys(["split", "split_type", "dup", "clone", "create"], ("split", "", 0)),
    "bcast": ("broadcast", "root", 1),
    **dict.fromkeys(["gather", "gatherv"], ("gather", "root", 1)),
    **dict.fromkeys(["scatter", "scatterv"], ("scatter", "root", 1)),
    "reduce": ("reduce", "root", 2),
    **dict.fromkeys(["send", "ssend", "bsend", "rsend"], ("send", "dest", 1)),
    "recv": ("recv", "source", 1),
    **dict.fromkeys(["probe", "mprobe"], ("recv", "source", 0)),
    **dict.fromkeys(
        ["sendrecv", "sendrecv_replace", "wait", "waitall", "waitany"], ("transfer", "", 0)
    ),
}


class MpiCall(Record):
    method: str  # as mpi4py names it
    is_world: bool = True  # whether its communicator is COMM_WORLD
    peer: int | None = None  # the other rank of a transfer, or the root of a collective
    tag: int = 0
    is_transfer: bool = False  # it needs some other rank, and not all of them


MPI_CALL = FactKind("mpi_call", MpiCall)
IS_FINALIZING = FactKind("is_finalizing_mpi", bool)  # of a process whose Python has ended
