"""The captures on which the TUI and the exports are tested."""

import tempfile
from pathlib import Path

from built import at, call, capture, group, rank, thread

from hangscope.collectors.files.paths import read_paths
from hangscope.model import bundle
from hangscope.model.capture import (
    Frame,
    Gap,
    Hold,
    Lock,
    LogEvent,
    NativeFrame,
    Operation,
    Process,
)
from hangscope.model.ranks import RankSet

BUNDLE = Path(__file__).parent / "bundles" / "format-1"
SOURCE = """\
def main():
    for step, batch in enumerate(loader):
        if rank == 77:
            dist.barrier()
        dist.all_reduce(loss)
        with metrics_lock:
            metrics.append(loss)

def upload():
    with metrics_lock:
        with session_lock:
            session.post(metrics)

def refresh():
    with session_lock:
        token_ready.wait()

main()
"""
_TIMEOUT = (
    "[rank{0}]:[E114 09:30:1{0}.000000 ProcessGroupNCCL.cpp:616] [Rank {0}] Watchdog caught "
    "collective operation timeout: WorkNCCL(SeqNum=58, OpType=ALLREDUCE, NumelIn=1024, "
    "NumelOut=1024, Timeout(ms)=600000) ran for 60001{0} milliseconds before timing out.\n"
)
LOG = "step 57 loss 2.31\n" + "".join(map(_TIMEOUT.format, (0, 1, 3)))
_START = at(18, "<module>")
_THREADING = "/usr/lib/python3.11/threading.py"


def mismatch():
    """Of a real job."""
    return bundle.load(BUNDLE)


def many_ranks(size=16_384, odd=None, source=SOURCE):
    odd = size * 4 // 7 if odd is None else odd
    processes = [
        rank(
            r,
            size,
            _START,
            *([at(4), call("barrier")] if r == odd else [at(5), call("all_reduce")]),
            issued=58,
            groups=[group(str(1 + r // 8), RankSet.span(r // 8 * 8, min(size, r // 8 * 8 + 8)), 9)],
        )
        for r in range(size)
    ]
    return capture(processes, source)


def lock_chain():
    """Three ranks wait for a fourth, which waits for a thread, which waits for another."""
    processes = [rank(r, 4, _START, at(5), call("all_reduce"), issued=58) for r in range(3)]
    held_up = rank(3, 4, _START, at(6, step=57), issued=57, native=["PyThread_acquire_lock_timed"])
    run = Frame(_THREADING, 1045, "_bootstrap_inner")
    uploader = thread(201, [run, at(11, "upload")])
    refresher = thread(202, [run, at(16, "refresh"), Frame(_THREADING, 629, "wait")])
    poller = thread(203, [], native=["epoll_wait"])
    uploader.name, refresher.name, poller.name = "uploader", "refresher", "gloo_tcp_loop"
    held_up.threads[0].lock = Lock("1", "Lock", "metrics_lock")
    uploader.lock, uploader.holds = Lock("2", "Lock", "session_lock"), [Hold("1", 1, 10)]
    refresher.holds = [Hold("2", 1, 15)]
    held_up.threads += [uploader, refresher, poller]
    held_up.environment = {"RANK": "3", "NCCL_DEBUG": "WARN"}
    return _with_all_sites(capture([*processes, held_up], SOURCE))


def _with_all_sites(made):
    lines = [rank(0, 1, at(line)) for line in (11, 16)]
    made.hosts[0].sites["/srv/train.py"] |= capture(lines, SOURCE).hosts[0].sites["/srv/train.py"]
    return made


def recorded(size=24):
    """The Flight Recorder shows that one host's ranks passed another size."""
    processes = [rank(r, size, _START, at(5), call("all_reduce"), issued=58) for r in range(size)]
    names = ["all_gather", "reduce_scatter", "all_reduce"] * 4
    for process in processes:
        process.groups[0].operations = [
            Operation(number, name, [[1024]], ["Float"], is_done=number < 58)
            for number, name in enumerate(names, 47)
        ]
        if process.host == "n1":
            process.groups[0].operations[-1].sizes = [[1000]]
    return capture(processes, SOURCE)


def missing_host():
    present = [*range(16), *range(24, 64)]
    return capture(
        [rank(r, 64, _START, at(5), call("all_reduce"), issued=58) for r in present], SOURCE
    )


def tpu_wait():
    """One host of four was started."""
    bridge = "/venv/lib/python3.11/site-packages/jax/_src/xla_bridge.py"
    calls = ("devices", "backends", "tpu_client_timer_callback", "make_tpu_client")
    frames = [at(3, "<module>"), *(Frame(bridge, 100, name) for name in calls)]
    process = Process(
        "t1v-n-w-0",
        4711,
        name="python3",
        age=340,
        environment={"TPU_ACCELERATOR_TYPE": "v4-32", "TPU_WORKER_ID": "0"},
        threads=[thread(4711, frames, native=["TpuPlatform_Initialize", "nanosleep"])],
        versions={"jax": "0.10.2"},
        facts={"accelerator": {"is_tpu_host": True}},
    )
    return capture([process], "import jax\n\nprint(jax.devices())\n")


def log_alone():
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "job.log").write_text(LOG)
        return read_paths([folder])


def hostile():
    """Markup of every kind, and control characters, wherever a job has a say."""
    text = "[red]\x1b[2J\u202e<script>```@click"
    made = many_ranks(3, source=SOURCE.replace("dist.barrier()", f"dist.barrier('{text}')"))
    made.hosts[0].name = text
    for process in made.processes:
        process.host = process.name = process.threads[0].name = process.groups[1].name = text
        process.command, process.environment = [text], {text: text}
        process.log, process.gaps = (
            [LogEvent("note", text, text, 1, {text: text})],
            [Gap(text, text)],
        )
        process.threads[0].native = [NativeFrame(text, text)]
        process.threads[0].frames[0] = Frame(f"/srv/{text}.py", 1, text, {text: text})
    return made


# Each with the words by which its first screen must give the cause away.
CASES = {
    "mismatch": (mismatch, ["rank 0 is in all_gather", "dist.all_gather(", "the `if` at"]),
    "lock chain": (lock_chain, ["X thread refresher", "token_ready.wait()", "release the lock"]),
    "TPU wait": (tpu_wait, ["TPU", "print(jax.devices())", "--worker=all"]),
    "log alone": (log_alone, ["for rank 2, which never reported", "○ ○ X ○"]),
    "sizes": (recorded, ["ranks 8-15", "n1 X X X X X X X X"]),
    "16,384 ranks": (many_ranks, ["X rank 9362", "dist.barrier()", "n1170 ○ ○ X ○", "2,047 hosts"]),
}
