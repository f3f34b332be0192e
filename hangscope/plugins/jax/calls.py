"""Recognising where a JAX process waits for the others. Holds for JAX 0.4.28 to 0.11."""

from __future__ import annotations

import re
from dataclasses import dataclass

from hangscope.analyzers import motion
from hangscope.analyzers.calls import DEVICE, Call, Source
from hangscope.analyzers.liveness import Basis
from hangscope.analyzers.motion import Motion
from hangscope.analyzers.thread import ThreadNode
from hangscope.model.capture import Group, Process
from hangscope.model.ranks import RankSet
from hangscope.patterns import FramePattern, bare_name
from hangscope.plugins.jax.facts import ACCELERATOR, XLA_WAIT, Accelerator
from hangscope.plugins.jax.logs import JAX_GAVE_UP

INITIALIZE = FramePattern("jax/_src/distributed.py", "initialize")
_SHUTDOWN = FramePattern("jax/_src/distributed.py", "shutdown")
# The processes tell each other their devices here, in whichever call first needs one.
BACKEND_START = FramePattern("jax/_src/xla_bridge.py", "_init_backend")
_MULTIHOST = FramePattern(
    "jax/experimental/multihost_utils.py",
    *("sync_global_devices", "process_allgather", "broadcast_one_to_all", "assert_equal"),
)
_COMPILE = FramePattern("jax/_src/compiler.py", "backend_compile", "backend_compile_and_load")
_LOWERING = FramePattern("jax/_src/interpreters/mlir.py", "lower_jaxpr_to_module")
_EXECUTION = FramePattern("jax/_src/interpreters/pxla.py", "__call__")
_RESULT_WAITS = [
    _EXECUTION,
    FramePattern("jax/_src/array.py", "_value", "block_until_ready"),
    FramePattern("jax/_src/api.py", "block_until_ready", "try_to_block", "effects_barrier"),
]
_RUNTIME_SYMBOL = re.compile(r"jax::(Pjit|Pmap)Function::Call|(jax|xla)::(PyArray|AwaitBuffers)")
_ORBAX = "/orbax/checkpoint/"

SHUTDOWN, START, BARRIER, KEY = "shutdown", "backend start", "barrier", "key"
COMPUTATION = "a computation"


@dataclass(frozen=True)
class JaxCall(Call):
    """A call in which a JAX process waits for the others.

    Computations are queued, so like NCCL's calls they all have the operation DEVICE.
    """

    kind: str = ""  # what a wait at the coordination service is for

    settings = "coordinator_address and num_processes"
    size_setting = "num_processes"
    reaching = (
        "check that coordinator_address names process 0's host, and that each process can "
        "reach it; unset any *_proxy variable"
    )

    def basis(self, thread: ThreadNode) -> Basis:
        """Return how well it is known that the thread waits for the other processes.

        It is a guess on a GPU or TPU, where a computation may be a long one of this process alone,
        and for a background thread, such as Orbax's, which waits for its counterpart and not for
        the main thread.
        """
        is_own = self.source is Source.DEVICE and not runs_on_cpu(thread.process)
        if is_own or not thread.is_main:
            return Basis.GUESSED
        return (
            Basis.INFERRED if thread.is_recorded else Basis.READ
        )  # dumps are of different moments

    def may_end_unseen(self, thread: ThreadNode) -> bool:
        return False

    @property
    def shows_its_place(self) -> bool:
        return True

    @property
    def may_run_at_exit(self) -> bool:
        return not self.is_rendezvous

    def __str__(self) -> str:
        return self.label


def _uses_jax(thread: ThreadNode) -> bool:
    if not thread.is_recorded:
        return "jax" in thread.process.versions
    frames = (frame for main in thread.job.main_threads for frame in main.frames)
    return thread.job.remembered("uses JAX", lambda: any("/jax/" in frame.file for frame in frames))


def jax_call(thread: ThreadNode) -> JaxCall | None:
    if not _uses_jax(thread) or not thread.frames:
        return None
    world, frames = thread.job.world, thread.stack.library

    def coordinated(kind: str, label: str, members: RankSet = world) -> JaxCall:
        # Who is to set a key is not known.
        return JaxCall(label, label, Group("coordination", members, "xla"), kind != KEY, kind=kind)

    if INITIALIZE.find(frames):
        return JaxCall("jax.distributed.initialize", "init_process_group", Group("", world, "xla"))
    if BACKEND_START.find(frames):
        is_waiting = not thread.motion.is_work
        return coordinated(START, "JAX's backend start") if is_waiting else None
    if not _stands_still(thread):
        return None
    if _SHUTDOWN.find(frames):
        is_cause = has_raised_before_shutdown(thread)
        return None if is_cause else coordinated(SHUTDOWN, "the shutdown barrier")
    if (wait := thread.record.fact(XLA_WAIT)) and wait.kind != "runtime":
        members = wait.members if (thread.rank or 0) in wait.members else world
        label = f"barrier {wait.name}" if wait.kind == BARRIER else f"a wait for key {wait.name}"
        return coordinated(wait.kind, label, members)
    if not waits_for_result(thread) or (runs_on_cpu(thread.process) and has_busy_threads(thread)):
        return None
    name, devices = _name(thread), Group("devices", world, "xla", is_default=True)
    return JaxCall(
        name or COMPUTATION, DEVICE, devices, source=Source.USER if name else Source.DEVICE
    )


def has_raised_before_shutdown(thread: ThreadNode) -> bool:
    """Return whether the process waits at the shutdown barrier after an error of its own.

    An error that follows from another process's failure does not count.
    """
    process = thread.process
    if not process.exception or JAX_GAVE_UP.search(process.exception_message):
        return False
    return len(thread.job.world) > 1 and thread.is_in(_SHUTDOWN) and _stands_still(thread)


def _stands_still(thread: ThreadNode) -> bool:
    """Return whether the thread may be in one unbroken wait.

    XLA sleeps while it waits, so a thread that woke has gone on. Only NCCL's set-up spins.
    """
    if thread.motion is Motion.BLOCKED or thread.is_recorded:
        return True
    is_first_run = _EXECUTION.matches(thread.frames[-1]) and not thread.has_moved
    return is_first_run and not runs_on_cpu(thread.process)


def waits_for_result(thread: ThreadNode) -> bool:
    """Whether a thread waits for something that it has given its device to do."""
    if not _uses_jax(thread) or not thread.frames or thread.is_in(_COMPILE):
        return False
    if wait := thread.record.fact(XLA_WAIT):
        return wait.kind == "runtime" and not thread.is_in(INITIALIZE, _SHUTDOWN, BACKEND_START)
    if any(pattern.matches(thread.frames[-1]) for pattern in (*_RESULT_WAITS, _MULTIHOST)):
        return True
    # JAX leaves its own frames out of a traceback.
    if thread.process.crash and thread.is_in(_MULTIHOST):
        return True
    return any(_RUNTIME_SYMBOL.match(frame.symbol) for frame in thread.record.native)


def _name(thread: ThreadNode) -> str | None:
    frames = thread.stack.library
    if orbax := next((frame for frame in frames if _ORBAX in frame.file), None):
        name = bare_name(orbax)
        return f"Orbax {name}" if re.fullmatch(r"[a-z]\w*", name) else "an Orbax barrier"
    utility = _MULTIHOST.find(frames)
    return bare_name(utility) if utility else None


def is_plain_without_pause(thread: ThreadNode) -> bool:
    """Return whether a JAX thread's wait is known without its native stack.

    Reading native stacks pauses a JAX process for seconds, so it is done only where it may help.
    """
    if "jax" not in thread.process.versions:
        return False
    is_known = thread.record.fact(XLA_WAIT) or thread.record.handoff or thread.syscall == "sleep"
    return bool(is_known) or thread.is_in(INITIALIZE, _SHUTDOWN, BACKEND_START, _COMPILE)


def is_in_orbax(thread: ThreadNode) -> bool:
    return any(_ORBAX in frame.file for frame in thread.frames)


def runs_on_cpu(process: Process) -> bool:
    return process.fact(ACCELERATOR, Accelerator()).backends == ["cpu"]


def has_busy_threads(thread: ThreadNode) -> bool:
    """Return whether a native thread of the process is busy.

    XLA computes and compiles on threads of its own, while Python sleeps.
    """
    natives = (t.samples for t in thread.process.threads if not t.stacks and t.samples)
    return any(motion.span(samples) > 0 and motion.is_busy(samples) for samples in natives)


def is_compiling(thread: ThreadNode) -> bool:
    """Return whether JAX is compiling for this thread.

    A live compilation in which no thread works does not count: it may wait for others' autotuning.
    """
    if not _uses_jax(thread) or not thread.is_in(_COMPILE, _LOWERING):
        return False
    return thread.motion.is_work or has_busy_threads(thread) or thread.is_recorded


def activity(thread: ThreadNode) -> str | None:
    if has_raised_before_shutdown(thread):
        return f"raised {thread.process.exception}"
    return "compiling" if is_compiling(thread) else None
