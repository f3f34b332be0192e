"""One rank finds nothing to do and exits, while the others wait for it to form a group."""

import os

import torch.distributed as dist


def main(rank: int) -> None:
    dist.barrier()
    print(f"rank {rank} is ready", flush=True)
    if rank == 2:
        os._exit(0)
    dist.new_group(list(range(dist.get_world_size())))


if __name__ == "__main__":
    dist.init_process_group("gloo")
    main(dist.get_rank())
