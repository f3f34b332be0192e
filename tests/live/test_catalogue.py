"""Every program of the catalogue gets its right answer."""

import pytest
from catalogue import CASES
from harness import Verdict, hangscope, watchdog

BY_NAME = {case.name: case for case in CASES}
# test_scenarios runs those between ranks under real torchrun.
BETWEEN_RANKS = ["mismatch", "uneven", "cycle", "absent", "stopped", "exited", "slow", "healthy"]


@pytest.mark.parametrize(
    "name", [n for n in BY_NAME if n.removeprefix("demo ") not in BETWEEN_RANKS]
)
def test_attach(new_job, name):
    if not (case := BY_NAME[name]).can_run:
        pytest.skip("needs cc")
    job = case.start(new_job())
    verdict = job.diagnose()
    assert case.judge(job, verdict) == "right", verdict
    assert len(verdict.findings) <= 1, verdict


@pytest.mark.parametrize(
    "code", ["lock-deadlock", "fork-inherited-lock", "gil-held", "worker-lost", "pipe-full"]
)
def test_under_the_watchdog(new_job, code):
    case = BY_NAME[f"demo {code}"]
    timeout = 1000 if code in ("lock-deadlock", "fork-inherited-lock", "pipe-full") else 3
    job = case.start(new_job(), watchdog("--timeout", timeout, "--on-stall", "kill", "--grace", 1))
    assert job.exit_code() == 124
    assert case.judge(job, job.latest_incident()) == "right", job.output


def test_independent_causes_are_separate_findings(ranks):
    job = ranks("""
        import threading
        ready()
        if rank == 1:
            os.mkfifo("fifo"); open("fifo")
        if rank == 2:
            with (lock := threading.Lock()), lock:
                pass
        dist.barrier()
    """)
    found = [(f["code"], f["culprits"][0]["rank"]) for f in job.diagnose().findings]
    assert found == [("lock-deadlock", 2), ("filesystem-wait", 1)]


def test_the_demo_needs_no_torch(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['torch'] = None")
    result = hangscope("demo", "--json", env={"PYTHONPATH": str(tmp_path)})
    assert (result.returncode, Verdict(result).cause["code"]) == (0, "lock-deadlock")
