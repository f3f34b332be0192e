"""One rank gets SIGSTOP in the middle of training."""

import signal

import torch
import torch.distributed as dist


def main(rank: int) -> None:
    print(f"rank {rank} is ready", flush=True)
    for step in range(100):
        if step == 7 and rank == 2:
            signal.raise_signal(signal.SIGSTOP)
        dist.all_reduce(torch.ones(4))


if __name__ == "__main__":
    dist.init_process_group("gloo")
    main(dist.get_rank())
