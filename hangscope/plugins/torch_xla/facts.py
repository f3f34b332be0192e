"""The functions by which torch_xla's threads are known."""

from __future__ import annotations

from hangscope.patterns import FramePattern

# torch_xla 2.1 to 2.9.
XLA_REPLICAS = FramePattern("torch_xla/_internal/pjrt.py", "_run_thread_per_device")
XLA_REPLICA = FramePattern("torch_xla/_internal/pjrt.py", "_thread_fn")
XLA_SPAWNED = FramePattern("torch_xla/_internal/pjrt.py", "__call__")  # passes the ordinal first
XLA_NEXT_BATCH = FramePattern("torch_xla/distributed/parallel_loader.py", "next_item")
XLA_LOADER = FramePattern("torch_xla/distributed/parallel_loader.py", "_loader_worker")
