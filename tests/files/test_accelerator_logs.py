"""Logs in the words of JAX 0.4.28 and 0.10, libtpu, NCCL and the GPU driver."""

import pytest
from left_behind import blames, bug_report, needs_shared, timeouts, traceback

import hangscope

ERROR = "jax.errors.JaxRuntimeError: "
WARNING = "xla_bridge.py:224: UserWarning: TPU backend initialization is taking more than 60.0 s"
ABORT = "F0312 09:00:01.000001 7 client.h:80] Terminating process because the JAX distributed ..."
XID = "[812.4] NVRM: Xid (PCI:0000:3b:00): {}, pid=4711, name=python, Ch 00000008\n"
STUCK = (
    "E0312 09:00:00.000001 7 rendezvous.cc:100] [id=0] This thread has been waiting for "
    "`all reduce` for 20 seconds and may be stuck. Expected 4 threads to join the rendezvous\n"
)


def barrier(name, reached, size, first, late, after="RPC: /CoordinationService/Barrier\n"):
    return (
        f"{ERROR}DEADLINE_EXCEEDED: Barrier timed out. Id: {name}::0. This usually happens early.\n"
        f"# of tasks that reached the barrier: {reached}/{size}.\n"
        f"The first task at the barrier: {first}. Some timed out task names:\n"
        + "".join(f"{task}\n" for task in late)
        + after
    )


def task(number):
    return f"/job:jax_worker/replica:0/task:{number}"


def stack(rank, line, file, function):
    return (
        f"rank {rank}\nThread 0x00007f01 (most recent call first):\n"
        f'  File "/env/lib/python3.12/site-packages/jax/{file}", line 80 in {function}\n'
        f'  File "/srv/train.py", line {line} in <module>\n\n'
    )


CASES = {
    "the tasks that missed a barrier, not those that then missed the shutdown": (
        barrier("save", 6, 8, 0, [5, 3]) + barrier("Shutdown::91", 2, 8, 0, [1, 2, 3, 4, 5, 6]),
        ("hang", ("rank-absent", [3, 5])),
    ),
    "a list of tasks at the very end": (
        barrier("save", 3, 4, 0, [2], after=""),
        ("hang", ("rank-absent", [2])),
    ),
    "the one task at a barrier": (
        barrier("save", 1, 4, task(0), map(task, [1, 2, 3])),
        ("hang", ("collective-mismatch", [0])),
    ),
    "the task at a barrier of another name": (
        barrier("save-8", 1, 4, 2, [0, 1, 3]) + barrier("save-7", 3, 4, 0, [2]),
        ("hang", ("collective-mismatch", [2])),
    ),
    "the one task that shut down": (
        barrier("Shutdown::91", 1, 4, 3, [0, 1, 2]) + ABORT,
        ("failed", ("rank-exited", [3])),
    ),
    "the rank that raised, not the tasks that then missed the shutdown": (
        traceback(1, "ValueError: no such shard") + barrier("Shutdown::91", 1, 2, 1, [0]),
        ("failed", ("rank-exited", [1])),
    ),
    "the tasks that never joined, in JAX 0.4": (
        f"{ERROR}DEADLINE_EXCEEDED: Barrier timed out. Barrier_id: PjRT_Client_Connect. Timed out "
        f"task names:\n{task(3)}\n{task(1)}\n\nAdditional GRPC error information\n",
        ("hang", ("rendezvous-incomplete", [1, 3])),
    ),
    "the task without a heartbeat": (
        f"{ABORT} The following tasks are unhealthy (stopped sending heartbeats):\n2\nThe tasks\n",
        ("failed", ("rank-exited", [2])),
    ),
    "the task that did not publish its devices": (
        f"{ERROR}GetKeyValue() timed out with key: cpu:local_topology/cpu/2 and duration: 2m\n",
        ("hang", ("rank-absent", [2])),
    ),
    "a thread that XLA waits for": (STUCK, ("hang", ("collective-stalled", []))),
    "nothing once XLA takes its warning back": (
        STUCK + "E0312 09:00:09.000001 7 rendezvous.cc:120] [id=0] This thread is unstuck\n",
        ("inconclusive",),
    ),
    "a slow TPU start": (WARNING, ("hang", ("tpu-init-wait", []))),
    "not a slow TPU start that the job outlived": (
        f"{WARNING}\n{barrier('save', 3, 4, 0, [2])}",
        ("hang", ("rank-absent", [2])),
    ),
    "a TPU in use": (
        "RuntimeError: ABORTED: The TPU is already in use by process with pid 77. Not attempting\n",
        ("failed", ("tpu-in-use", [])),
    ),
    "not a helper that was refused the TPU, where the job had another fault": (
        f"libtpu.so already in use by another process.\n{barrier('save', 3, 4, 0, [2])}",
        ("hang", ("rank-absent", [2])),
    ),
    "two ranks on one GPU": (
        "[rank3]: Duplicate GPU detected : rank 3 and rank 0 both on CUDA device 3000\n",
        ("failed", ("gpu-binding", [0, 3])),
    ),
    "the rank whose GPU is hidden": (
        traceback(1, "RuntimeError: CUDA error: invalid device ordinal"),
        ("failed", ("gpu-binding", [1])),
    ),
    "nothing in a script that binds its GPUs": (
        "#SBATCH --gpus-per-task=1\nstep 1 on a TPU v4-8\n",
        ("inconclusive",),
    ),
    "a GPU that fell off the bus": (XID.format(79), ("hang", ("device-stalled", []))),
    "nothing in an Xid that is a program's own fault": (XID.format(31), ("inconclusive",)),
    "the silent rank before an Xid of nobody's": (
        timeouts([0, 1, 3]) + XID.format(79),
        ("hang", ("rank-absent", [2]), ("device-stalled", [])),
    ),
    "the process whose stack is in another multihost call": (
        stack(0, 7, "experimental/multihost_utils.py", "broadcast_one_to_all")
        + stack(1, 9, "experimental/multihost_utils.py", "process_allgather")
        + stack(2, 9, "experimental/multihost_utils.py", "process_allgather"),
        ("hang", ("collective-mismatch", [0])),
    ),
    "a stack in the TPU's start": (
        stack(0, 3, "_src/xla_bridge.py", "tpu_client_timer_callback"),
        ("hang", ("tpu-init-wait", [0])),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_names(tmp_path, name):
    text, expected = CASES[name]
    (tmp_path / "job.log").write_text(text)
    assert blames(tmp_path / "job.log") == expected


@needs_shared
@pytest.mark.parametrize(
    ("opening", "code", "words"),
    [
        (
            "on one TPU Host by Accident",
            "tpu-init-wait",
            ["1 of 4 hosts of a v4-32", "--worker=all"],
        ),
        ("TPU backend gets stuck", "tpu-init-wait", ["10.130.0.14:8471", "--worker=all"]),
        ("DataLoader hangs with PJRT", None, []),
        ("I'm not familiar with Slurm", "gpu-binding", ["--gpu-bind=none"]),
    ],
)
def test_real_bug_reports(opening, code, words):
    analysis = hangscope.analyze(bug_report(opening))
    assert [finding["code"] for finding in analysis.findings] == [code] * bool(code)
    assert all(finding["confidence"] != "confirmed" for finding in analysis.findings)
    assert all(word in str(analysis.findings) for word in words)
