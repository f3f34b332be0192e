"""One rank forks its DataLoader worker while another thread holds the dataset's lock."""

import threading
import time

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset


class Cached(Dataset):
    def __init__(self) -> None:
        self.cache_lock = threading.Lock()

    def warm_up(self) -> None:
        self.cache_lock.acquire()
        time.sleep(1)
        self.cache_lock.release()

    def __len__(self) -> int:
        return 100

    def __getitem__(self, index: int) -> torch.Tensor:
        with self.cache_lock:
            return torch.full((4,), float(index))


def main(rank: int) -> None:
    data = Cached()
    if rank == 2:
        threading.Thread(target=data.warm_up).start()
    batches = iter(DataLoader(data, num_workers=1, multiprocessing_context="fork"))
    time.sleep(1)
    print(f"rank {rank} is ready", flush=True)
    for batch in batches:
        dist.all_reduce(batch)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    main(dist.get_rank())
