"""What is saved of a JAX process and its threads."""

from __future__ import annotations

from typing import Any, Literal

from msgspec.structs import replace

from hangscope.model.capture import FileLock, Record
from hangscope.model.facts import FactKind, HasFacts
from hangscope.model.ranks import RankSet
from hangscope.patterns import FramePattern


class XlaWait(Record):
    """A wait in JAX's native code: at the coordination service, or anywhere else in XLA."""

    kind: Literal["barrier", "key", "runtime"]
    name: str = ""
    members: RankSet = RankSet()  # of a barrier that is not for all processes


class Accelerator(Record):
    """What a process's framework has made of its devices."""

    backends: list[str] = []  # those that JAX has started
    backend_errors: list[str] = []  # why it could not start others
    wanted_gpus: list[int] = []  # the indices, among the visible GPUs, that JAX was told to use
    is_tpu_host: bool = False
    tpu_holder: FileLock | None = None  # another process's hold on the TPU, or a leftover lock file
    replicas: int = 0  # how many threads torch_xla has started, one for each device
    has_group_per_thread: bool = False  # torch.distributed is patched for such threads


class JaxState(Record):
    """Which of a job's processes this is, by which the ranks of a JAX job are told apart."""

    process_id: int | None = None  # None before `jax.distributed.initialize`
    process_count: int | None = None
    coordinator: str | None = None
    has_joined: bool = False


# What it calls a `key` is the name of a barrier or of a leaf, and no secret.
ORBAX = FramePattern("orbax/checkpoint/")
JAX_STATE = FactKind("jax", JaxState, is_saved=False)
XLA_WAIT = FactKind("xla_wait", XlaWait, has_ids=True)
SAVED_STEP = FactKind("saved_step", int)  # of the thread that finishes one of Orbax's saves
ACCELERATOR = FactKind("accelerator", Accelerator)


def update_accelerator(process: HasFacts, **changes: Any) -> None:
    """Set some fields of the fact, which the readers of JAX, torch_xla and TPUs fill together."""
    found = replace(process.fact(ACCELERATOR, Accelerator()), **changes)
    is_of_interest = process.fact(JAX_STATE) or found != Accelerator()
    process.note(ACCELERATOR, found if is_of_interest else None)
