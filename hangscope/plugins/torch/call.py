"""How torch's backends behave within an operation."""

from __future__ import annotations

from collections.abc import Iterable

from hangscope.analyzers import motion
from hangscope.analyzers.calls import DEVICE, Call
from hangscope.analyzers.thread import ThreadNode
from hangscope.plugins.torch.facts import GLOO_WORKER_THREAD

_TRANSFER_SHARE = 0.05  # of a core; gloo's idle socket loop takes a tenth of this
_GLOO_THREADS = (GLOO_WORKER_THREAD, "gloo_tcp_loop")


class TorchCall(Call):
    settings = "MASTER_ADDR, MASTER_PORT and WORLD_SIZE"
    reaching = "check that each rank can reach MASTER_ADDR, and that no older job has its port"

    @property
    def sleeps_until_done(self) -> bool:
        """Whether the caller sleeps unbroken until the operation ends, as with gloo.

        CUDA and MPI spin while they wait, and a rendezvous retries.
        """
        return self.group.backend == "gloo" and self.operation != DEVICE and not self.is_rendezvous

    @property
    def founds_its_group(self) -> bool:
        """Whether this is a batch of transfers that must first make its group's communicator.

        A batch uses the whole group's communicator, which the group's first call makes.
        """
        is_first = self.group.is_recorded and not any(op.is_done for op in self.group.operations)
        return self.label == "batch_isend_irecv" and self.group.is_queued and is_first

    def is_transferring(self, members: Iterable[ThreadNode]) -> bool:
        """Return whether gloo's own threads are moving data for these ranks."""
        is_gloo = self.group.backend in ("gloo", "") and self.operation != DEVICE
        return is_gloo and any(map(_is_moving_data, members))


def _is_moving_data(member: ThreadNode) -> bool:
    native = [other for other in member.siblings if not other.frames and other.samples]
    # Older versions do not name their threads, so take those that sleep between messages, as
    # gloo's do. NCCL's proxy, an OpenMP team or any other thread that only spins does not.
    own = [other for other in native if other.record.name in _GLOO_THREADS] or [
        other for other in native if other.samples[-1].switches > other.samples[0].switches
    ]
    return any(
        motion.cpu_share(other.samples) > _TRANSFER_SHARE
        or (other.record.name == GLOO_WORKER_THREAD and motion.has_run(other.samples))
        for other in own
    )
