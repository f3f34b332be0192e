"""Errors that a rank raises because of another, and ranks that only a person's words identify."""

import pytest
from left_behind import blames, timeouts, torchrun_ends, traceback

LOST = "RuntimeError: [gloo/transport/tcp/pair.cc:534] Connection closed by peer [10.0.0.7]:412"
STEPS = "".join(f"2026-03-01 10:00:0{step} step {step}\n" for step in range(9))
PEER_MEMORY = "RuntimeError: CUDA error: Invalid access of peer GPU memory over nvlink"


def each(ranks, error, **options):
    return "".join(traceback(rank, error, **options) for rank in ranks)


def cancelled(clock, why=""):
    return f"slurmstepd: error: *** JOB 8 ON n1 CANCELLED AT 2026-03-01T{clock} {why}***\n"


def spied(function, file):
    return f'Thread 7 (idle): "MainThread"\n    {function} ({file}:41)\n    <module> (train.py:9)\n'


BARRIER = spied("barrier", "torch/distributed/distributed_c10d.py")
VICTIMS = {
    "another library's timeout": (
        traceback(1, "RuntimeError: DeepEP error: timeout (dispatch CPU)"),
        ("hang", ("rank-absent", [])),
    ),
    "a timeout in a later line": (
        traceback(3, "RuntimeError: inner error in HcclAllreduce", call="all_reduce(x)")
        + "[rank3]: EI0002: The wait for the remote rank times out\n",
        ("hang", ("rank-absent", [])),
    ),
    "a kernel that gave up": (
        "DeepEP timeout check failed: rank = 1, thread = 5, value = 1024)\n"
        + traceback(1, "RuntimeError: CUDA error: unspecified launch failure"),
        ("hang", ("collective-stalled", [])),
    ),
    "a timeout for which no one waited": (
        each([1, 2, 3], "TimeoutError: index.json did not appear"),
        ("hang", ("no-progress", [])),
    ),
    "a timeout for which the others waited": (
        traceback(1, "TimeoutError: the reward took too long") + timeouts([0, 2, 3]),
        ("failed", ("rank-exited", [1])),
    ),
    "an argument named timeout": (
        traceback(1, "TypeError: barrier() got an unexpected keyword argument 'timeout'"),
        ("failed", ("rank-exited", [1])),
    ),
    "a store that went away": (
        traceback(5, "torch.distributed.DistNetworkError: Broken pipe", call="barrier()"),
        ("failed", ("rank-exited", [])),
    ),
    "a checkpoint that failed on one": (
        each(range(4), "api.CheckpointException: CheckpointException ranks:dict_keys([2])"),
        ("failed", ("rank-exited", [2])),
    ),
    "nonsense for an object": (
        traceback(1, "RuntimeError: Tried to allocate more than 1EB", call="all_gather_object(x)"),
        ("failed", ("collective-mismatch", [])),
    ),
    "a neighbour's GPU": (
        each([0, 1], PEER_MEMORY) + traceback(2, "RuntimeError: uncorrectable NVLink error"),
        ("failed", ("rank-exited", [2])),
    ),
    "broken pipes after a crash": (
        traceback(1, "ValueError: bad sample")
        + traceback(0, "RuntimeError: DataLoader worker (pid(s) 77) exited unexpectedly")
        + traceback(2, "BrokenPipeError: [Errno 32] Broken pipe"),
        ("failed", ("rank-exited", [1])),
    ),
    "a broken pipe alone": (
        traceback(2, "BrokenPipeError: [Errno 32] Broken pipe"),
        ("failed", ("rank-exited", [2])),
    ),
    "a preempted job": (
        STEPS
        + cancelled("10:00:09", "DUE TO PREEMPTION ")
        + traceback(1, LOST, call="barrier()")
        + traceback(2, "RuntimeError: DataLoader worker (pid 9) is killed by signal: Terminated."),
        ("inconclusive",),
    ),
    "a job cancelled in silence": (STEPS + cancelled("14:00:00"), ("hang", ("no-progress", []))),
    "torchrun gave up": (
        'Traceback (most recent call last):\n  File "/bin/torchrun", line 8, in <module>\n'
        '  File "/site-packages/torch/distributed/elastic/rendezvous/a.py", line 6, in run\n'
        "torch.distributed.elastic.rendezvous.api.RendezvousTimeoutError\n",
        ("hang", ("rendezvous-incomplete", [])),
    ),
    "DeepSpeed's last rank": (
        "['python', 'train.py', '--local_rank=3'] exits with return code = -9\n",
        ("failed", ("rank-exited", [])),
    ),
    "Lightning's child": (
        "[rank: 2] Child process with PID 44 terminated with code -9. Forcefully ending\nKilled\n",
        ("failed", ("rank-exited", [2])),
    ),
    "aborts with no reason": (
        "".join(f"srun: error: n1: task {task}: Aborted\n" for task in range(3)),
        ("failed", ("rank-exited", [])),
    ),
    "an error of NCCL's own": (
        traceback(9, "DistBackendError: NCCL error in: a.cpp:3, internal error", call="barrier()"),
        ("failed", ("rank-exited", [])),
    ),
    "a queue pair that is not set up": (
        "NCCL WARN Call to ibv_modify_qp failed with 110 Connection timed out, on dev mlx5_0:1\n",
        ("failed", ("network-fault", [])),
    ),
    "models that differ": (
        traceback(5, "RuntimeError: DDP expects same model across all ranks, but Rank 5 has 2"),
        ("failed", ("collective-mismatch", [])),
    ),
    "an error on being told to stop": (
        timeouts([1, 2, 3])
        + torchrun_ends(4, 1)
        + traceback(0, "RuntimeError: Received signal 15"),
        ("hang", ("rank-absent", [0])),
    ),
    "a logger's prefix on the first line alone": (
        "[2026-03-01 10:00:00 TP2] Scheduler hit an exception: "
        + traceback(None, "torch.OutOfMemoryError: CUDA out of memory."),
        ("failed", ("rank-exited", [2])),
    ),
    "the rank that had loaded its model": (
        traceback(0, "ValueError: there are other ranks that didn't finish loading."),
        ("hang", ("rank-absent", [])),
    ),
    "a worker that is cancelled": (
        "Worker proc VllmWorker-3 died unexpectedly\n" + traceback(1, "RuntimeError: cancelled"),
        ("failed", ("worker-lost", [])),
    ),
    "words that only look like a stall": (
        "early stopping: no progress for 5 epochs\nno heartbeat file given\nran 3 times out of 5\n",
        ("inconclusive",),
    ),
    "a program's own watchdog": (
        "".join(f"[rank{rank}]: ERROR the step timed out, exiting\n" for rank in range(3))
        + torchrun_ends(4, 1, status=1),
        ("hang", ("no-progress", [])),
    ),
    "the only rank that aborts": (
        torchrun_ends(4, 1, status=-6),
        ("failed", ("rank-exited", [1])),
    ),
    "a long evaluation": (
        STEPS + "2026-03-01 13:59:00 eval shard 9 done\n" + cancelled("14:00:00"),
        ("inconclusive",),
    ),
    "an abort of MPI's": (
        "MPI_ABORT was invoked on rank 3 in communicator MPI_COMM_WORLD\nwith errorcode 1.\n",
        ("failed", ("rank-exited", [3])),
    ),
    "a kill that explains the timeouts": (
        "(raylet) 1 Workers killed due to memory pressure (OOM)\n" + timeouts(range(4)),
        ("failed", ("rank-exited", [])),
    ),
}


@pytest.mark.parametrize("name", VICTIMS)
def test_whose_fault(tmp_path, name):
    (log := tmp_path / "job.log").write_text(VICTIMS[name][0])
    assert blames(log) == VICTIMS[name][1]


@pytest.mark.parametrize("others", ["ranks 1-7 are at:", "Ranks 1, 2 and 3", "All other ranks:"])
def test_a_stack_may_stand_for_several_ranks(tmp_path, others):
    (log := tmp_path / "job.log").write_text(f"rank 0:\n{spied('load', 'a.py')}{others}\n{BARRIER}")
    assert blames(log) == ("hang", ("rank-absent", [0]))


FORMATS = {
    "brackets": "[03-01 10:{minute:02}:00][Rank {rank}/4] Epoch [{epoch}] Step {step}",
    "loguru": "2026-03-01 10:{minute:02}:00.1 | INFO     | a:b:8 - [GPU rank {rank}] iter {minute}",
    "terse": "10:{minute:02}:00 r{rank} step={minute}",
    "JSON": '{{"ts": "2026-03-01T10:{minute:02}:00Z", "rank": {rank},"msg":"a","step":{minute}}}',
}


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("end", [cancelled("14:00:00"), "[03-01 11:00:00] training stalled\n"])
def test_a_loggers_own_tags_show_who_fell_behind(tmp_path, name, end):
    rows = (
        FORMATS[name].format(minute=minute, epoch=minute // 10, step=minute % 10, rank=rank)
        for minute in range(1, 11)
        for rank in range(4)
        if (rank, minute) != (1, 10)
    )
    (log := tmp_path / "job.log").write_text("\n".join([*rows, end]))
    assert blames(log) == ("hang", ("rank-absent", [1]))


def test_labelled_lines_of_one_length_are_not_one_wrapped_line(tmp_path):
    def stack(rank):
        file = (
            "/srv/data.py" if rank == 2 else "/site-packages/torch/distributed/distributed_c10d.py"
        )
        yield "Timeout (0:05:00)!"
        yield "Thread 0x00007f1 (most recent call first):"
        yield f'  File "{file}", line 41 in {"read" if rank == 2 else "barrier"}'
        yield '  File "/srv/train.py", line 9 in <module>'

    text = "".join(f"{rank}: {row}\n" for rank in range(4) for row in stack(rank))
    (log := tmp_path / "job.log").write_text(text)
    assert blames(log) == ("hang", ("rank-absent", [2]))
