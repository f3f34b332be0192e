"""What a process's stack and environment say of its TPU slice."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from hangscope.model.capture import Frame
from hangscope.model.ranks import MAX_RANK
from hangscope.patterns import FramePattern
from hangscope.plugins.launchers.variables import items, number

# The number in a TPU's name counts cores up to v5p, and chips in the "e" generations.
_TPU_TYPE = re.compile(r"(v\d\w*|tpu\d\w*)-(\d{1,6})")
_BY_CHIPS = re.compile(r"v\d(e|lite\w*)")
_CORES_OF_A_HOST, _CHIPS_OF_A_HOST, _CHIPS_OF_A_LONE_HOST = 8, 4, 8
_TPU_VM_NAME = re.compile(r"(?:t1v-n-\w+-w|worker)-(\d{1,5})(?:\..*)?")

TPU_LOCK_FILE = "/tmp/libtpu_lockfile"


@dataclass(frozen=True)
class TpuSlice:
    kind: str = ""  # v4-32
    hosts: int | None = None
    worker: int | None = None  # which of them this is
    slices: int = 1
    names: tuple[str, ...] = ()  # of its hosts


def hosts_of_tpu(kind: str) -> int | None:
    if not (match := _TPU_TYPE.fullmatch(kind)):
        return None
    count = int(match[2])
    if _BY_CHIPS.fullmatch(match[1]):
        return 1 if count <= _CHIPS_OF_A_LONE_HOST else count // _CHIPS_OF_A_HOST
    return max(1, count // _CORES_OF_A_HOST)


def tpu_slice(variables: Mapping[str, str], host: str = "") -> TpuSlice:
    """Describe a process's TPU slice from its environment and its host's name.

    GKE sets these variables. On a plain TPU VM, only the metadata server may know the slice.
    """
    kind = variables.get("TPU_ACCELERATOR_TYPE", "")
    addresses = {a.rpartition(":")[0] for a in items(variables.get("TPU_PROCESS_ADDRESSES"))}
    bounds = [number(side) or 0 for side in items(variables.get("TPU_HOST_BOUNDS"))]
    is_confined = variables.get("TPU_PROCESS_BOUNDS") == "1,1,1"  # to a part of one host
    names = tuple(items(variables.get("TPU_WORKER_HOSTNAMES")))
    hosts = (
        int(is_confined)
        or len(addresses)
        or len(names)
        or (math.prod(bounds) if bounds else 0)
        or hosts_of_tpu(kind)
    )
    worker = number(variables.get("TPU_WORKER_ID"))
    if worker is None and (named := _TPU_VM_NAME.fullmatch(host)):
        worker = int(named[1])
    slices = number(variables.get("MEGASCALE_NUM_SLICES")) or 1
    return TpuSlice(kind, hosts if hosts and hosts < MAX_RANK else None, worker, slices, names)


def tpu_chips(variables: Mapping[str, str]) -> list[str]:
    """The chips to which a process is confined; none where it takes all of its host's."""
    return items(variables.get("TPU_VISIBLE_CHIPS") or variables.get("TPU_VISIBLE_DEVICES"))


# JAX 0.4.28 to 0.11.
_JAX_TPU_START = FramePattern("jax/_src/xla_bridge.py", "tpu_client_timer_callback")
_DEEPEST_TPU_START = 6  # frames from the innermost
# The first of these that a process calls starts the runtime; later calls return at once.
_XLA_DEVICE_QUERIES = [
    FramePattern("torch_xla/torch_xla.py", "device"),
    FramePattern(
        "torch_xla/core/xla_model.py",
        *("<lambda>", "get_xla_supported_devices", "xla_device", "is_xla_device"),
    ),
    FramePattern(
        "torch_xla/runtime.py",
        *("xla_device", "global_device_count", "addressable_device_count", "global_ordinal"),
        *("process_index", "process_count", "world_size", "global_runtime_device_count"),
        *("global_runtime_device_attributes", "addressable_runtime_device_count"),
    ),
]


def starts_tpu(frames: Sequence[Frame], variables: Mapping[str, str]) -> bool:
    """Whether a thread is in the call that starts the TPU runtime."""
    if _JAX_TPU_START.find(frames[-_DEEPEST_TPU_START:]):
        return True
    is_query = bool(frames) and any(query.matches(frames[-1]) for query in _XLA_DEVICE_QUERIES)
    return is_query and variables.get("PJRT_DEVICE", "").startswith("TPU")
