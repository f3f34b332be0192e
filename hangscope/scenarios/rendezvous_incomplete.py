"""One rank was given another world size than the rest."""

import os

import torch.distributed as dist

if __name__ == "__main__":
    rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    print(f"rank {rank} is ready", flush=True)
    dist.init_process_group("gloo", rank=rank, world_size=world_size + (rank == 1))
    dist.barrier()
