"""Real JAX under a real Slurm, whose GPUs are stand-ins."""

import os
import subprocess

import pytest
from harness import (
    HANGSCOPE,
    PYTHON,
    READY,
    Job,
    Verdict,
    free_port,
    hangscope,
    needs,
    needs_root,
    wait_until,
    watchdog,
)
from slurm import start_cluster

pytestmark = [needs_root, needs("slurmctld", "slurmd", "srun", "munged", "ip")]
BOUND = ["-N1", "-n2", "--gpus-per-task=1"]

# JAX picks the GPU. The backend is the CPU's, and fails as CUDA's does where that GPU is hidden.
PRELUDE = """\
import jax
from jax._src import xla_bridge
def start_backend():
    wanted = int(jax.config.values["jax_cuda_visible_devices"])
    if wanted >= len(os.environ["CUDA_VISIBLE_DEVICES"].split(",")):
        raise RuntimeError("Failed call to cuDeviceGet: invalid device ordinal")
    return xla_bridge.make_cpu_client()
xla_bridge.register_backend_factory("stand_in", start_backend)
"""
PROGRAM = """
jax.distributed.initialize(f"127.0.0.1:{sys.argv[1]}", **eval(sys.argv[2]))
ready()
print(jax.devices())
time.sleep(600)
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    daemons = Job(tmp_path_factory.mktemp("slurm"))
    try:
        yield start_cluster(daemons, gpus=2)
    finally:
        daemons.end()


@pytest.fixture
def srun(cluster, new_job):
    inside, variables = cluster
    settings = {**variables, "JAX_PLATFORMS": "stand_in", "PYTHONUNBUFFERED": "1"}
    yield lambda job, *words: job.start([*inside, "srun", *words], settings)
    # An srun that is merely killed keeps its GPUs.
    cancel = [*inside, "scancel", "--signal=KILL", "--partition=main"]
    subprocess.run(cancel, env={**os.environ, **variables}, check=True)


def test_doctor_warns_of_the_binding_and_accepts_the_fix(srun, new_job):
    bound = srun(new_job(), *BOUND, *HANGSCOPE, "doctor")
    assert bound.exit_code() == 0
    bound.wait_for("task 1 sees 1 GPU, and JAX or `set_device(local_rank)` will ask for GPU 1", 1)
    bound.wait_for("--gpu-bind=none", 1)

    fixed = srun(new_job(), *BOUND, "--gpu-bind=none", *HANGSCOPE, "doctor")
    assert fixed.exit_code() == 0
    fixed.wait_for("ok GPU binding: task 1 sees 2 GPUs", 1)


@pytest.mark.extended
def test_a_task_asks_for_a_gpu_that_it_cannot_see(srun, new_job):
    job = new_job().write(PROGRAM, READY + PRELUDE)
    srun(job, *BOUND, "--label", PYTHON, "train.py", free_port(), "{}").wait_ready(2, 180)
    job.wait_for("Unable to initialize backend")
    live = job.diagnose()
    assert (live.status, live.blames[0], list(live.blames[1])) == ("hang", "gpu-binding", [1])
    assert live.cause["summary"] == "rank 1 asks for GPU 1, and can see only 1 GPU"
    assert (live.cause["confidence"], live.cause["waiting_ranks"]) == ("confirmed", [0])
    assert "--gpu-bind=none" in live.cause["help"][0]

    logged = Verdict(hangscope("analyze", job.log, "--json"))
    assert (logged.blames[0], list(logged.blames[1])) == ("gpu-binding", [1])


@pytest.mark.extended
def test_one_gpu_for_each_task_is_no_finding_where_it_works(srun, new_job):
    job = new_job().write(PROGRAM, READY + PRELUDE)
    srun(job, *BOUND, PYTHON, "train.py", free_port(), "dict(local_device_ids=[0])")
    job.wait_ready(2, 180)
    wait_until(lambda: job.output.count("[CpuDevice") == 2, "both backends")
    verdict = job.diagnose()
    assert (verdict.status, verdict.findings) == ("healthy", [])


def test_the_watchdog_explains_a_task_that_dies_before_it_is_a_rank(srun, new_job):
    job = new_job().write("""
        if int(os.environ["SLURM_LOCALID"]) >= len(os.environ["CUDA_VISIBLE_DEVICES"].split(",")):
            raise RuntimeError("CUDA error: invalid device ordinal")  # culprit
    """)
    srun(job, *BOUND, *watchdog(), PYTHON, "train.py")
    assert job.exit_code() == 1
    verdict = job.latest_incident()
    assert (verdict.status, verdict.blames) == ("failed", ("gpu-binding", {1: job.line()}))
