"""Causes that no program of the catalogue has. The corpus keeps these tests' captures as scenes."""

from pathlib import Path

import psutil
import pytest
from catalogue.services import mpi
from harness import free_port, needs, torchrun, wait_until
from left_behind import blames, timeout

long = pytest.mark.long
LOGS = {
    "a truncated message": (
        "[rank1]: gpu4:77:80 [1] NCCL WARN NET/Socket : peer 10.0.0.2<4242> "
        "message truncated : receiving 1024 bytes instead of 512\n",
        ("failed", ("collective-mismatch", [])),
    ),
    "timeouts far apart": (
        timeout(0, 58) + timeout(1, 940),
        ("hang", ("collective-mismatch", [])),
    ),
    "faulthandler's alarm": (
        "Timeout (0:05:00)!\nThread 0x00007f1 (most recent call first):\n"
        '  File "/srv/train.py", line 9 in <module>\n',
        ("hang", ("no-progress", [None])),
    ),
}


@pytest.mark.parametrize("name", LOGS)
def test_a_log_shows(tmp_path, name):
    text, expected = LOGS[name]
    (log := tmp_path / "job.log").write_text(text)
    assert blames(log) == expected


def test_a_saved_torch_xla_job_whose_replica_threads_share_a_group():
    saved = Path(__file__).parents[1] / "bundles" / "torch-xla-2.1"
    assert blames(saved) == ("hang", ("xla-threads-share-group", [0, 1]))


@long
def test_a_thread_waits_for_a_lock_that_the_finished_main_thread_kept(script):
    job = script("""
        import threading
        def flush():
            lock.acquire()  # culprit
        (lock := threading.RLock()).acquire()
        threading.Thread(target=flush).start()
        ready()
    """)
    verdict = job.diagnose()
    assert (verdict.status, verdict.blames) == ("hang", ("exit-blocked", {None: job.line()}))


@long
def test_torchrun_waits_for_a_node_that_may_be_late(new_job):
    meeting = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    job = new_job().write("").start(torchrun(1, "--nnodes=2", *meeting))
    wait_until(psutil.Process(job.pid).net_connections, "its store to listen")
    verdict = job.diagnose()
    assert (verdict.status, verdict.cause["code"]) == ("inconclusive", "rendezvous-incomplete")


@long
@needs("mpirun")
def test_mpi_ranks_in_one_call_on_different_communicators(new_job):
    program = "others = [comm.Dup() for _ in range(3)]; others[rank].Barrier()"
    (case,) = mpi("different communicators", "collective-stalled", program)
    verdict = case.start(new_job()).diagnose()
    assert (verdict.status, verdict.blames) == ("inconclusive", ("collective-stalled", {}))
