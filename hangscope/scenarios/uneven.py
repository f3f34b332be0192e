"""One rank's shard is shorter, so it leaves the training loop before the others."""

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel


def main(rank: int) -> None:
    model = DistributedDataParallel(torch.nn.Linear(8, 1))
    world_size = dist.get_world_size()
    shard = torch.randn(10 * world_size - 1, 4, 8)[rank::world_size]
    print(f"rank {rank} is ready", flush=True)
    for step, batch in enumerate(shard):
        loss = model(batch).square().mean()
        loss.backward()
        print(f"step {step}")
    dist.barrier()


if __name__ == "__main__":
    dist.init_process_group("gloo")
    main(dist.get_rank())
