"""Makes operations of every kind, saves torch's own dump of them, and waits to be read."""

import contextlib
import os
import pickle
import sys
import time

import torch
import torch.distributed as dist

backend, rounds = sys.argv[1], int(sys.argv[2])
rank = int(os.environ["RANK"])
if backend == "nccl":
    if (gpus := torch.cuda.device_count()) < 2:  # NCCL lets ranks share a GPU only across hosts
        os.environ.update(NCCL_HOSTID=str(rank), NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    torch.cuda.set_device(rank % gpus)
dist.init_process_group(backend)
pair = dist.new_group([0, 1])


def tensor(*size, dtype=torch.float32):
    return torch.zeros(size, dtype=dtype, device="cuda" if backend == "nccl" else "cpu")


def größe():
    dist.all_reduce(
        tensor(2, 1, 1, 1, 1, 3, dtype=torch.int64),
        group=pair,
    )


for _ in range(rounds):
    größe()
    dist.barrier()
    dist.broadcast(tensor(dtype=torch.bfloat16), 1)
    dist.all_gather([tensor(3), tensor(3)], tensor(3))
    (dist.send if rank else dist.recv)(tensor(5), 1 - rank)
    swap = [dist.P2POp(way, tensor(2), 1 - rank) for way in (dist.isend, dist.irecv)]
    for work in dist.batch_isend_irecv(swap):
        work.wait()
if backend == "nccl":
    torch.cuda.synchronize()
if rank == 0:
    unfinished = dist.all_reduce(tensor(7), async_op=True)
time.sleep(1)  # for the watchdog to retire what has ended

entries, c10d = [], torch._C._distributed_c10d
for name, *arguments in (["_dump_nccl_trace"], ["_dump_fr_trace"], ["_dump_fr_trace", "nccl2"]):
    with contextlib.suppress(AttributeError, TypeError):
        keywords = {"backend": arguments[0]} if arguments else {}
        entries += pickle.loads(getattr(c10d, name)(**keywords)).get("entries", [])
with open(f"dump{os.getpid()}", "wb") as file:
    pickle.dump(entries, file)
print("it is ready", flush=True)
time.sleep(1000)
