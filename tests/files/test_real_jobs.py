"""Real gloo jobs that die, diagnosed from what they leave and nothing else."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from harness import JOINED, READY, TORCH, Verdict, hangscope, torchrun, wait_until

long = pytest.mark.long
IMPATIENT = (
    "from datetime import timedelta; dist.barrier(); "
    "dist.distributed_c10d._set_pg_timeout(timedelta(seconds=6))\n"
)
LOOP = """
for step in range(5):
    if rank == {rank} and step == 3:
        {fault}  # culprit
    dist.all_reduce(x)
"""


@pytest.fixture
def dead_job(new_job):
    def run(program, *options, env=()):
        job = new_job().write(program, READY + TORCH + JOINED + IMPATIENT)
        command = torchrun(3, *options)
        job.start(command, env).exit_code(180)
        return job

    return run


def analyze(*paths):
    return Verdict(hangscope("analyze", "--json", *paths))


@pytest.mark.quick_variants("raise")
@pytest.mark.parametrize(
    ("fault", "rank", "status", "code", "has_line"),
    [
        ("time.sleep(600)", 1, "hang", "rank-absent", False),
        ("raise ValueError('bad batch')", 2, "failed", "rank-exited", True),
        pytest.param("os.kill(os.getpid(), 9)", 1, "failed", "rank-exited", False, marks=long),
        pytest.param("os._exit(0)", 1, "failed", "rank-exited", False, marks=long),
        pytest.param("sys.exit(3)", 0, "failed", "rank-exited", False, marks=long),
        pytest.param("dist.barrier()", 2, "hang", "collective-mismatch", True, marks=long),
        pytest.param(
            "import ctypes, faulthandler; faulthandler.enable(); ctypes.string_at(0)",
            *(1, "failed", "rank-exited", True),
            marks=long,
        ),
    ],
)
def test_a_log_alone_names_the_rank(dead_job, fault, rank, status, code, has_line):
    job = dead_job(LOOP.format(rank=rank, fault=fault))
    verdict = analyze(job.log)
    expected = status, (code, {rank: job.line() if has_line else None})
    assert (verdict.status, verdict.blames) == expected, job.output


@long
def test_the_rank_that_gloo_aborts_for_a_size_is_not_blamed(dead_job):
    job = dead_job(LOOP.format(rank=0, fault="x = torch.ones(4000)"))
    assert analyze(job.log).blames == ("collective-mismatch", {}), job.output


@long
def test_reads_the_mismatch_that_torch_itself_finds(dead_job):
    program = LOOP.format(rank=2, fault="x = torch.ones(7)")
    job = dead_job(program, env={"TORCH_DISTRIBUTED_DEBUG": "DETAIL"})
    code, culprits = analyze(job.log).blames
    assert (code, set(culprits)) == ("collective-mismatch", {2}), job.output


@long
@pytest.mark.parametrize(
    ("at_exit", "culprits"),
    [("time.sleep, 6", {0: None}), ("os._exit, 1", {})],
    ids=["rank 2 times out too", "rank 2 is ended first"],
)
def test_follows_a_wait_through_a_transfer(dead_job, at_exit, culprits):
    job = dead_job(f"""
        __import__("atexit").register({at_exit})
        pair = dist.new_group([0, 1], timeout=timedelta(seconds=4))
        if rank == 0:
            time.sleep(600)
        if rank == 1:
            dist.recv(x, src=0, group=pair)
        dist.all_reduce(x)
    """)
    verdict = analyze(job.log)
    assert verdict.blames == ("rank-absent", culprits), job.output
    assert "for rank 0" in verdict.cause["summary"]


@long
def test_reads_the_folder_of_log_dir(dead_job):
    program = LOOP.format(rank=1, fault="{}['missing']")
    job = dead_job(program, "--standalone", "--local-addr=127.0.0.1", "--log-dir=logs", "-r", "3")
    assert analyze(job.folder / "logs").blames == ("rank-exited", {1: job.line()})


@long
def test_keeps_the_attempts_of_a_restarted_job_apart(new_job):
    job = new_job().write("""
        attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
        import torch.distributed as dist
        store = dist.FileStore(f"store{attempt}", 3)
        dist.init_process_group("gloo", store=store, rank=int(os.environ["RANK"]), world_size=3)
        dist.barrier()
        if dist.get_rank() == 2 - attempt:
            raise KeyError(attempt)  # culprit
        dist.barrier()
    """)
    job.start(torchrun(3, "--standalone", "--local-addr=127.0.0.1", "--max-restarts=1"))
    job.exit_code(240)
    assert analyze(job.log).blames == ("rank-exited", {1: job.line()}), job.output
    assert analyze(job.log, "--attempt", 1).blames == ("rank-exited", {2: job.line()})


@long
def test_tracebacks_after_ctrl_c_name_the_line(new_job):
    program = LOOP.format(rank=1, fault="ready(); time.sleep(600)")
    job = new_job().write(program, READY + TORCH + JOINED).start(torchrun(3)).wait_ready(1)
    os.kill(job.pid, signal.SIGINT)
    job.exit_code()
    assert analyze(job.log).blames == ("rank-absent", {1: job.line()}), job.output


DUMPING = """
    import faulthandler, signal, threading
    faulthandler.register(signal.SIGUSR1, open(f"faulthandler_rank{rank}.txt", "w"))
    open(f"pid{rank}", "w").write(str(os.getpid()))
    def dump():
        c10d = torch._C._distributed_c10d
        while not os.path.exists("dump"):
            time.sleep(0.05)
        open(f"pickled/trace_{rank}", "wb").write(c10d._dump_fr_trace(True, False, False))
        open(f"json/{rank}.json", "wb").write(c10d._dump_fr_trace_json(True, False))
        os.write(1, b"dumped\\n")
    for folder in ("pickled", "json"):
        os.makedirs(folder, exist_ok=True)
    threading.Thread(target=dump, daemon=True).start()
    for step in range(5):
        if step == 3:
            ready()
        if rank == 1 and step == 3:
            time.sleep(600)  # culprit
        dist.all_reduce(x)
"""


def output_of(program, *arguments):
    command = [Path(sys.executable).with_name(program), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=True, timeout=60).stdout


def test_every_kind_of_dump_of_one_hang_names_the_same_rank(ranks):
    job = ranks(DUMPING)
    pids = [int((job.folder / f"pid{rank}").read_text()) for rank in range(3)]
    wait_until(lambda: all(psutil.Process(pid).status() == "sleeping" for pid in pids), "a halt")
    (job.folder / "dump").touch()
    wait_until(lambda: job.output.count("dumped") == 3, "the dumps")
    for folder in ("pickled", "json"):
        assert analyze(job.folder / folder).blames == ("rank-absent", {1: None})

    commands = {
        "py-spy": ["py-spy", "dump", "--pid"],
        "py-spy-locals": ["py-spy", "dump", "--locals", "--full-filenames", "--pid"],
        "py-spy-json": ["py-spy", "dump", "--json", "--pid"],
        "pystack": ["pystack", "remote", "--no-color"],
    }
    for name, command in commands.items():
        texts = [output_of(*command, pid) for pid in pids]
        (folder := job.folder / name).mkdir()
        for rank, text in enumerate(texts):
            (folder / f"rank{rank}.txt").write_text(text)
        assert analyze(folder).blames == ("rank-absent", {1: job.line()}), texts
        pasted = Verdict(hangscope("analyze", "--json", "-", input="".join(texts)))
        assert [(c["pid"], c["line"]) for c in pasted.cause["culprits"]] == [(pids[1], job.line())]

    files = [job.folder / f"faulthandler_rank{rank}.txt" for rank in range(3)]
    for pid in pids:
        os.kill(pid, signal.SIGUSR1)
    wait_until(lambda: all("fork_ranks.py" in file.read_text() for file in files), "the stacks")
    assert analyze(*files, job.folder / "pickled").blames == ("rank-absent", {1: job.line()})
