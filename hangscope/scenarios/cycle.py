"""Each rank of a ring receives before it sends."""

import torch
import torch.distributed as dist


def main(rank: int) -> None:
    world_size = dist.get_world_size()
    ours, theirs = torch.full((4,), float(rank)), torch.empty(4)
    print(f"rank {rank} is ready", flush=True)
    dist.recv(theirs, src=(rank - 1) % world_size)
    dist.send(ours, dst=(rank + 1) % world_size)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    main(dist.get_rank())
