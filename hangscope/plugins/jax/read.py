"""Reading JAX's state from an unprepared process: which process it is, and its backends.

Holds for JAX 0.4.28 to 0.11.
"""

from __future__ import annotations

import contextlib

from hangscope.memory.objects import Interpreter
from hangscope.memory.reader import UNEXPECTED, Unreadable, looks_like_pointer
from hangscope.model.ranks import MAX_RANK
from hangscope.plugins.jax.facts import JAX_STATE, Accelerator, JaxState, update_accelerator
from hangscope.plugins.jax.read_waits import (
    note_coordination_waits,
    note_runtime_waits,
    note_saved_steps,
)
from hangscope.plugins.plugin import Readers
from hangscope.plugins.sample import LiveProcess

_FLAG_SLOTS = 3


def note_jax(process: LiveProcess, python: Interpreter) -> None:
    """Note which of the job's processes this is, and what JAX has made of its devices."""
    if not any("/jaxlib/" in library.path for library in python.memory.libraries.values()):
        return
    devices = _read_devices(python)
    process.note(JAX_STATE, _read_state(python, has_backends=bool(devices.backends)))
    update_accelerator(
        process,
        backends=devices.backends,
        backend_errors=devices.backend_errors,
        wanted_gpus=devices.wanted_gpus,
        is_tpu_host=devices.is_tpu_host,
    )


def _read_devices(python: Interpreter) -> Accelerator:
    devices, bridge = Accelerator(), python.module("jax._src.xla_bridge")
    with contextlib.suppress(KeyError):  # JAX is half imported
        devices.backends = list(python.names(bridge["_backends"]))
        errors = python.names(bridge["_backend_errors"])
        devices.backend_errors = [
            f"Unable to initialize backend '{name}': {python.string(error) or ''}"
            for name, error in errors.items()
        ]
        devices.wanted_gpus = _indices(python, bridge["CUDA_VISIBLE_DEVICES"])
    if flag := python.module("jax._src.cloud_tpu_init").get("running_in_cloud_tpu_vm"):
        devices.is_tpu_host = python.is_true(flag)
    return devices


def _read_state(python: Interpreter, *, has_backends: bool) -> JaxState:
    state = JaxState()
    with contextlib.suppress(KeyError):
        # These are the class's defaults, and so no attributes, until `initialize` sets them.
        own = python.attributes(python.module("jax._src.distributed")["global_state"])
        number, count = python.integer(own["process_id"]), python.integer(own["num_processes"])
        if number is not None and count is not None and 0 <= number < count < MAX_RANK:
            state.process_id, state.process_count = number, count
            state.coordinator = python.string(own["coordinator_address"])
            state.has_joined = "preemption_sync_manager" in own or has_backends
    return state


def _indices(python: Interpreter, flag: int) -> list[int]:
    """Return the GPU indices in a JAX flag, which keeps a value like "all" or "0,1" in a slot."""
    for slot in python.memory.words(flag + 16, _FLAG_SLOTS):
        with contextlib.suppress(Unreadable):
            parts = (python.string(slot) or "").split(",") if looks_like_pointer(slot) else [""]
            if all(part.isdecimal() for part in parts):
                return list(map(int, parts))
    return []


READERS = Readers(
    before_stacks=[note_jax],
    threads=[note_coordination_waits, note_runtime_waits, note_saved_steps],
    ignored_errors=UNEXPECTED,
)
