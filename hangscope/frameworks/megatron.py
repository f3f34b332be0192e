"""Megatron Core 0.16, from its source."""

from hangscope.frameworks.framework import Collective, Framework, Mistake, WorkerWait
from hangscope.patterns import FramePattern

_CORE = "megatron/core/"
_ASYNC_SAVE = f"{_CORE}dist_checkpointing/strategies/async_utils.py"
_WRITER = FramePattern(_ASYNC_SAVE, "is_current_async_call_done")
_MICROBATCHES = "every stage must run the same `num_microbatches`, and skip the same batches"

MEGATRON = Framework(
    "Megatron",
    [FramePattern(_CORE)],
    packages=["megatron"],
    checkouts=[f"/{_CORE}"],
    collectives=[
        Collective(
            FramePattern(f"{_CORE}dist_checkpointing/serialization.py", "save", "load"),
            prefix="dist_checkpointing.",
        ),
        Collective(FramePattern(_ASYNC_SAVE, "maybe_finalize_async_calls")),
        Collective(
            FramePattern(f"{_CORE}timers.py", "log", "write", "get_all_timers_string"),
            prefix="timers.",
            hint="it gathers the times of all",
        ),
        Collective(
            FramePattern(f"{_CORE}timers.py", "start", "stop"),
            "a timer with `barrier=True`",
            hint="a timer that only some ranks start needs `barrier=False`",
        ),
        Collective(
            FramePattern(f"{_CORE}distributed/finalize_model_grads.py", "finalize_model_grads"),
            weight=0,
        ),
    ],
    fixes={Mistake.CROSSED_TRANSFERS: _MICROBATCHES, Mistake.STRAY_COLLECTIVE: _MICROBATCHES},
    handle_waits=[
        FramePattern(
            f"{_CORE}pipeline_parallel/p2p_communication.py", "_communicate", "_communicate_shapes"
        ),
        FramePattern(
            f"{_CORE}pipeline_parallel/schedules.py",
            "forward_backward_pipelining_with_interleaving",
        ),
        FramePattern(
            f"{_CORE}distributed/param_and_grad_buffer.py",
            *("start_param_sync", "finish_param_sync", "finish_grad_sync"),
        ),
        FramePattern(f"{_CORE}tensor_parallel/layers.py", "backward"),
    ],
    worker_waits=[WorkerWait(_WRITER, "its checkpoint writer")],
    idle_threads=[FramePattern(f"{_CORE}utils.py", "_controller")],
)
