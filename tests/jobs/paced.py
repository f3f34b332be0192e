"""A gloo job whose steps take BASE seconds, and in which rank LATE loses DELAY more, on average.

$PLAN is one JSON object. When a file `dump` appears, each rank dumps its recorder.
"""

import gc
import json
import os
import random
import threading
import time

import torch
import torch.distributed as dist

PLAN = json.loads(os.environ["PLAN"])
KIND, BASE, DELAY, LATE = (PLAN[name] for name in ("kind", "base", "delay", "late"))
dist.init_process_group("gloo")
rank, size, x = dist.get_rank(), dist.get_world_size(), torch.ones(8)


def delay_at(step):
    if step < PLAN["onset"]:
        return 0
    if KIND == "turns":
        return DELAY * (step % size == rank)
    if KIND == "chance":
        return DELAY * (random.Random(f"{PLAN} {step}").randrange(size) == rank)
    if KIND in ("seldom", "garbage"):
        return 4 * DELAY * (rank == LATE and step % 4 == 0)
    if KIND == "stage":
        return DELAY * (rank // 2 == LATE // 2)
    return DELAY * (rank == LATE)


def spin(seconds, clock=time.monotonic):
    end = clock() + seconds
    while clock() < end: pass  # spin  # fmt: skip  # noqa: E701


class Data(torch.utils.data.Dataset):
    def __len__(self):
        return 10**6

    def __getitem__(self, step):
        time.sleep((BASE + delay_at(step)) * bool(delay_at(step)))
        return x


class Cycle:
    """Garbage that takes long to collect."""

    def __init__(self, seconds):
        self.seconds, self.itself = seconds, self

    def __del__(self):
        time.sleep(self.seconds)  # garbage


class Pause(torch.autograd.Function):
    @staticmethod
    def forward(_, value):
        return value

    @staticmethod
    def backward(_, gradient):
        time.sleep(BASE / 6)
        return gradient


class Layers(torch.nn.ModuleList):
    def forward(self, value):
        for layer in self:
            value = Pause.apply(layer(value))
        return value


def dump():
    while not os.path.exists("dump"):
        time.sleep(0.05)
    with open(f"dumps/trace_{rank}", "wb") as file:
        file.write(torch._C._distributed_c10d._dump_fr_trace())


def pairs(*members):
    return [(dist.new_group(pair), rank in pair) for pair in members]


threading.Thread(target=dump, daemon=True).start()
if KIND in ("groups", "stage", "balanced stages"):
    within, across = (
        next(g for g, own in pairs(*p) if own) for p in [([0, 1], [2, 3]), ([0, 2], [1, 3])]
    )
if KIND == "buckets":
    layers = Layers(torch.nn.Linear(8 + n, 9 + n) for n in range(4))
    model = torch.nn.parallel.DistributedDataParallel(layers, bucket_cap_mb=0.0002)
batches = iter(torch.utils.data.DataLoader(Data(), num_workers=int(KIND == "loader")))

for step in range(10**6):
    if step == PLAN["onset"] + PLAN["steps"]:
        os.write(1, b"%d is ready\n" % rank)
    if KIND == "loader":
        next(batches)  # loader
    elif KIND == "spin":
        spin(delay_at(step))
    elif KIND == "garbage" and delay_at(step):
        Cycle(delay_at(step))
        gc.collect(0)
    elif seconds := delay_at(step):
        time.sleep(seconds)  # sleep

    if KIND == "buckets":
        time.sleep(BASE / 3)
        model(x).sum().backward()
    elif KIND == "groups":
        time.sleep(BASE / 2)
        dist.all_reduce(x, group=within)
        time.sleep(BASE / 2)
        dist.all_reduce(x, group=across)
    elif KIND in ("handle", "overlapped"):
        work = dist.all_reduce(x, async_op=True)
        time.sleep(BASE + DELAY * (KIND == "overlapped" and rank != LATE))
        work.wait()
    elif "stage" in KIND:
        for _ in range(4):
            rank < 2 or dist.recv(x, rank - 2)
            time.sleep(BASE / 4)
            rank > 1 or dist.send(x, rank + 2)
        dist.all_reduce(x, group=within)
    else:
        spin(BASE / 2, time.thread_time) if KIND == "crowded" else time.sleep(BASE)
        dist.all_reduce(x)
