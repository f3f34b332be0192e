"""The manual's batch script, on real Slurm and a stand-in GPU."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from accelerators import gpu_variables
from harness import PYTHON, needs, needs_root, wait_until
from slurm import start_cluster

pytestmark = [needs_root, needs("slurmctld", "slurmd", "munged", "ip", "jq", "cc")]
MANUAL = Path(__file__).parents[2] / "docs" / "clusters.md"
PROGRAM = """
    import ctypes, hangscope, threading
    print(node := os.environ["SLURMD_NODENAME"], file=open("nodes", "a"), flush=True)
    print(os.getpid(), 0, 0, -15 * (sys.argv[1] == "gpu"), file=open("gpus", "w"), flush=True)
    hangscope.watch(3)
    if sys.argv[1] == "code":
        with (lock := threading.Lock()), lock:
            pass
    if node == "a":
        ctypes.CDLL("libcuda.so.1").cuStreamSynchronize(None)
"""


@pytest.mark.parametrize(
    ("fault", "nodes", "ending"),
    [
        pytest.param("gpu", ["a", "b"], "COMPLETED", marks=pytest.mark.extended),
        pytest.param("code", ["a"], "FAILED", marks=pytest.mark.long),
    ],
)
def test_only_a_fault_of_hardware_is_requeued(new_job, fault, nodes, ending):
    inside, variables = start_cluster(job := new_job().write(PROGRAM))
    variables |= gpu_variables(job.folder) | {"PATH": f"{sys.prefix}/bin:{os.environ['PATH']}"}
    (script,) = re.findall(r"```bash\n(#!.*?)```", MANUAL.read_text(), re.DOTALL)
    (job.folder / "watched.sh").write_text(script)

    def ask(*words):
        options = {"env": {**os.environ, **variables}, "cwd": job.folder, "text": True}
        return subprocess.check_output([*inside, *words], **options).strip()

    def final_state():
        state = ask("squeue", "-h", "--states=all", "-j", number, "-o%T")
        return state in ("COMPLETED", "FAILED") and state

    number = ask("sbatch", "--parsable", "-N1", "watched.sh", PYTHON, "train.py", fault)
    state = wait_until(final_state, "the job's end", 180)
    logs = [path.read_text() for path in (*job.folder.glob("*.out"), *job.folder.glob("*/*/log"))]
    assert (state, (job.folder / "nodes").read_text().split()) == (ending, nodes), logs
    assert ("ExcNodeList=a" in ask("scontrol", "show", "job", number)) == (fault == "gpu")
