"""Reading JAX's state from an unprepared process: which process it is, and its backends.

Holds for JAX 0.4.28 to 0.11.
"""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, field

from hangscope.memory.objects import Interpreter
from hangscope.memory.reader import Unreadable, looks_like_pointer
from hangscope.model.ranks import MAX_RANK

_FLAG_SLOTS = 3


@dataclass
class JaxState:
    process_id: int | None = None  # None before `jax.distributed.initialize`
    process_count: int | None = None
    coordinator: str | None = None
    has_joined: bool = False
    backends: list[str] = field(default_factory=list)
    backend_errors: list[str] = field(default_factory=list)
    wanted_gpus: list[int] = field(default_factory=list)
    is_tpu_host: bool = False


def read_jax(python: Interpreter) -> JaxState | None:
    """None where the process has not imported JAX. Raises Unreadable."""
    if not any("/jaxlib/" in library.path for library in python.memory.libraries.values()):
        return None
    state, bridge = JaxState(), python.module("jax._src.xla_bridge")
    with contextlib.suppress(KeyError):  # JAX is half imported
        state.backends = list(python.names(bridge["_backends"]))
        errors = python.names(bridge["_backend_errors"])
        state.backend_errors = [
            f"Unable to initialize backend '{name}': {python.string(error) or ''}"
            for name, error in errors.items()
        ]
        state.wanted_gpus = _indices(python, bridge["CUDA_VISIBLE_DEVICES"])
    if flag := python.module("jax._src.cloud_tpu_init").get("running_in_cloud_tpu_vm"):
        state.is_tpu_host = python.is_true(flag)
    with contextlib.suppress(KeyError):
        # These are the class's defaults, and so no attributes, until `initialize` sets them.
        own = python.attributes(python.module("jax._src.distributed")["global_state"])
        number, count = python.integer(own["process_id"]), python.integer(own["num_processes"])
        if number is not None and count is not None and 0 <= number < count < MAX_RANK:
            state.process_id, state.process_count = number, count
            state.coordinator = python.string(own["coordinator_address"])
            state.has_joined = "preemption_sync_manager" in own or bool(state.backends)
    return state


def _indices(python: Interpreter, flag: int) -> list[int]:
    """A flag keeps its name and its value, such as "all" or "0,1", in slots."""
    for slot in python.memory.words(flag + 16, _FLAG_SLOTS):
        with contextlib.suppress(Unreadable):
            parts = (python.string(slot) or "").split(",") if looks_like_pointer(slot) else [""]
            if all(part.isdecimal() for part in parts):
                return list(map(int, parts))
    return []
