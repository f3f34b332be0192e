"""mpi4py, which leaves no frame of its own."""

from hangscope.plugins.mpi.facts import IS_FINALIZING, MPI_CALL
from hangscope.plugins.plugin import Plugin

PLUGIN = Plugin(
    "mpi",
    modules=["mpi4py"],
    facts=[IS_FINALIZING, MPI_CALL],
    readers=f"{__name__}.read:READERS",
    rules=f"{__name__}.rules:RULES",
)
