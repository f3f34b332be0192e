"""Which GPUs a process uses, and what NVML's readings say of them."""

from __future__ import annotations

from collections import defaultdict

from hangscope.analyzers.job import Job
from hangscope.analyzers.motion import Motion
from hangscope.analyzers.thread import ThreadNode
from hangscope.model.capture import Gpu
from hangscope.plugins.gpu.facts import gpu_binding
from hangscope.plugins.jax.calls import waits_for_result
from hangscope.plugins.jax.facts import ACCELERATOR, Accelerator
from hangscope.plugins.torch.calls import waits_for_device

_LOOKS = 3  # a GPU is judged by this many of its latest readings
_BUSY_PERCENT = 90
_WORKING_MEMORY_PERCENT = 2  # a kernel that waits for a peer polls a flag, and shows 0


def gpus_of(thread: ThreadNode) -> list[Gpu]:
    if not (present := thread.job.gpus.get(thread.process.host)):
        return []
    return thread.job.remembered(("GPUs", thread), lambda: _choose(thread, present))


def _choose(thread: ThreadNode, present: list[Gpu]) -> list[Gpu]:
    process = thread.process
    listed = [gpu for gpu in present if process.pid in gpu.pids]
    if listed and (len(listed) == 1 or len(thread.job.world) < 2):
        return listed
    # A rank may leave a stray context on GPU 0. NVML lists no processes on a GPU that is lost,
    # and in a container it lists them by pids that we do not know.
    binding = gpu_binding(process.environment)
    visible = [str(gpu.index) for gpu in present] if binding.visible is None else binding.visible
    wanted = process.fact(ACCELERATOR, Accelerator()).wanted_gpus
    local = process.environment.get("LOCAL_RANK", "")
    indices = wanted or [int(local) if local.isdecimal() else _place(thread, binding.local_id)]
    names = visible if len(visible) == 1 else [visible[i] for i in indices if i < len(visible)]
    named = [g for g in present if any(n == str(g.index) or g.uuid.startswith(n) for n in names)]
    usable = [gpu for gpu in named if gpu in listed or not _has_known_users(gpu, thread)]
    return usable or listed


def _place(thread: ThreadNode, local_id: int | None) -> int:
    """Return a rank's index on its host: its local id, or else its position among those ranks.

    The id is not enough, since `mp.spawn` sets none, or leaves all ranks with their task's.
    """
    job, host = thread.job, thread.process.host
    here = job.remembered("ranks by host", lambda: _ranks_by_host(job)).get(host, [])
    ids = {gpu_binding(job.ranks[rank].environment).local_id for rank in here}
    if thread.rank not in here or (local_id is not None and len(ids) == len(here)):
        return local_id or 0
    return here.index(thread.rank or 0)


def _ranks_by_host(job: Job) -> dict[str, list[int]]:
    ranks = defaultdict(list)
    for rank, process in sorted(job.ranks.items()):
        ranks[process.host].append(rank)
    return ranks


def _has_known_users(gpu: Gpu, thread: ThreadNode) -> bool:
    return any(thread.job.process(thread.process.host, pid) for pid in gpu.pids)


def waits_for_gpu(thread: ThreadNode) -> bool:
    is_still = thread.motion not in (Motion.ADVANCING, Motion.UNKNOWN) and bool(thread.frames)
    return (
        is_still and not thread.has_moved and (waits_for_device(thread) or waits_for_result(thread))
    )


def _latest(percents: list[int]) -> list[int]:
    return percents[-_LOOKS:] if len(percents) > 1 else []


def is_computing(gpu: Gpu) -> bool:
    """Return whether the GPU has used its memory lately, which a waiting kernel does not."""
    return max(_latest(gpu.memory_percent), default=0) >= _WORKING_MEMORY_PERCENT


def is_spinning(gpu: Gpu) -> bool:
    """Return whether the GPU keeps running kernels that move no data, as in a wait for a peer."""
    return min(_latest(gpu.kernel_percent), default=0) >= _BUSY_PERCENT and not is_computing(gpu)


def is_idle(gpu: Gpu) -> bool:
    return max(_latest(gpu.kernel_percent), default=1) == 0


def awaits_computing_gpu(thread: ThreadNode) -> bool:
    return any(map(is_computing, gpus_of(thread))) and waits_for_gpu(thread)
