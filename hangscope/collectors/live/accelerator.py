"""Putting together what JAX or torch_xla has made of a process's devices."""

from __future__ import annotations

import contextlib
from collections.abc import Collection
from functools import partial

from hangscope.collectors.live.member import Member
from hangscope.collectors.redact import Redactor
from hangscope.memory.objects import Interpreter
from hangscope.memory.reader import Unreadable
from hangscope.model.capture import Thread
from hangscope.plugins.jax.facts import Accelerator
from hangscope.plugins.torch_xla.read import number_replicas
from hangscope.plugins.tpu.facts import starts_tpu
from hangscope.plugins.tpu.read import find_tpu_holder
from hangscope.system.deadline import call_within

_DEADLINE = 1.5


def read_accelerator(
    member: Member,
    python: Interpreter | None,
    threads: Collection[Thread],
    exception: str,
    redactor: Redactor,
) -> Accelerator | None:
    """Also gives each of torch_xla's threads its rank."""
    found = Accelerator(replicas=number_replicas(threads))
    if jax := member.jax:
        found.backends, found.wanted_gpus = jax.backends, jax.wanted_gpus
        found.backend_errors = [redactor.message(error) for error in jax.backend_errors]
        found.is_tpu_host = jax.is_tpu_host
    is_starting = any(starts_tpu(thread.frames, member.environment) for thread in threads)
    with contextlib.suppress(Unreadable, KeyError):
        if python and is_starting:  # torch_xla sets the slice's variables just before
            member.environment = python.environment() or member.environment
        if python and found.replicas > 1:
            world = python.module("torch.distributed.distributed_c10d")["_world"]
            found.has_group_per_thread = python.type_name(world) == "ThreadLocalWorld"
    if is_starting or any(map(_says_tpu_is_held, filter(None, (exception, *found.backend_errors)))):
        search = partial(find_tpu_holder, member.pid, member.environment)
        found.tpu_holder = call_within(_DEADLINE, search)
    return found if member.jax or found != Accelerator() else None


def _says_tpu_is_held(error: str) -> bool:
    from hangscope.log_patterns import recognise
    from hangscope.plugins.tpu.logs import PATTERNS  # which brings in the whole engine

    return any(kind in ("tpu held", "tpu lock") for kind, _ in recognise(error, PATTERNS))
