"""A DDP job that trains as it should."""

import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel


def main(rank: int) -> None:
    model = DistributedDataParallel(torch.nn.Linear(8, 1))
    print(f"rank {rank} is ready", flush=True)
    for _ in range(50_000):
        model(torch.randn(4, 8)).square().mean().backward()
        time.sleep(0.01)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    main(dist.get_rank())
