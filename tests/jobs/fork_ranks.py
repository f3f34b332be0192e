"""Runs a script as several ranks, importing torch only once: a quick stand-in for torchrun."""

import multiprocessing
import os
import runpy
import sys

import torch
import torch.distributed


def run(script, rank, size):
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size))
    torch.set_num_threads(1)
    runpy.run_path(script, run_name="__main__")


script, size = sys.argv[1], int(sys.argv[2])
context = multiprocessing.get_context("fork")
ranks = [context.Process(target=run, args=(script, rank, size)) for rank in range(size)]
for process in ranks:
    process.start()
for process in ranks:
    process.join()
