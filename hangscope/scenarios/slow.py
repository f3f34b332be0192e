"""Rank 0 writes a long checkpoint while the others wait. This is no hang."""

import tempfile
import time

import torch
import torch.distributed as dist


def save_checkpoint() -> None:
    shard = torch.randn(1 << 18)
    for _ in range(10_000):
        with tempfile.TemporaryFile() as file:
            torch.save(shard, file)
        time.sleep(0.05)


def main(rank: int) -> None:
    print(f"rank {rank} is ready", flush=True)
    if rank == 0:
        save_checkpoint()
    dist.barrier()


if __name__ == "__main__":
    dist.init_process_group("gloo")
    main(dist.get_rank())
