"""One rank sleeps for an hour before a retry, while the others wait for it."""

import time

import torch
import torch.distributed as dist


def back_off(attempt: int) -> None:
    time.sleep(60**attempt)


def main(rank: int) -> None:
    print(f"rank {rank} is ready", flush=True)
    for step in range(100):
        if step == 7 and rank == 1:
            back_off(attempt=2)
        dist.all_reduce(torch.ones(4))


if __name__ == "__main__":
    dist.init_process_group("gloo")
    main(dist.get_rank())
