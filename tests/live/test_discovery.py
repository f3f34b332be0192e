"""Finding the whole job, and only that job, under each launcher."""

import shlex

import pytest
from harness import (
    JOBS,
    JOINED,
    PYTHON,
    READY,
    TORCH,
    free_port,
    meeting_point,
    needs,
    needs_root,
    torchrun,
)
from slurm import start_cluster

HANG = """
    ready()
    if rank == 1:
        time.sleep(1000)  # culprit
    dist.barrier()
"""


def joined_by(rank, size):
    return f"rank = int({rank}); dist.init_process_group('gloo', rank=rank, world_size={size})\n"


def assert_found_from(job, pids, waiting=(0,)):
    for pid in pids:
        verdict = job.diagnose("--no-native", pid=pid)
        assert verdict.blames == ("rank-absent", {1: job.line()}), pid
        assert verdict.cause["waiting_ranks"] == list(waiting)


@pytest.mark.extended
def test_torchrun_from_its_shell_launcher_ranks_and_children(new_job):
    children = "import subprocess; subprocess.Popen(['sleep', '1000'])\n"
    children += "if rank == 0 and os.fork() == 0: time.sleep(1000)\n"
    job = new_job().write(HANG, READY + TORCH + JOINED + children)
    job.start(["sh", "-c", f"{shlex.join(torchrun(2))}; true"]).wait_ready(2)
    assert_found_from(job, [process.pid for process in job.processes()])
    roles = sorted((p["role"], p.get("rank", -1)) for p in job.saved_processes())
    assert roles == [
        *[("launcher", -1), ("rank", 0), ("rank", 1)],
        *[("worker", 0), ("worker", 0), ("worker", 1)],
    ]


@pytest.mark.long
def test_spawn_where_only_the_workers_have_a_rank_variable(new_job):
    job = new_job().write(
        """
        def main(index):
            rank = 1 - index
            os.environ.update(RANK=str(rank), WORLD_SIZE="2")
            dist.init_process_group("gloo")
            loader = torch.utils.data.DataLoader([1, 2], num_workers=1, multiprocessing_context="spawn")
            batches = iter(loader)
            next(batches)
            ready()
            if rank == 1:
                time.sleep(1000)  # culprit
            dist.barrier()
        if __name__ == "__main__":
            torch.multiprocessing.spawn(main, nprocs=2)
        """,  # noqa: E501
        READY + TORCH,
    )
    job.start([PYTHON, "train.py"], meeting_point()).wait_ready(2)
    assert_found_from(job, [job.pid, job.processes()[-1].pid])


@pytest.mark.long
def test_scripts_started_by_hand_with_no_variables_at_all(new_job):
    address = f"tcp://127.0.0.1:{free_port()}"
    joined = (
        f"rank = int(sys.argv[1]); dist.init_process_group('gloo', '{address}', None, 2, rank)\n"
    )
    job = new_job().write(HANG, READY + TORCH + joined)
    for rank in range(2):
        job.start([PYTHON, "train.py", rank])
    assert_found_from(job.wait_ready(2), [process.pid for process in job.started])


@pytest.mark.long
def test_two_torchruns_of_one_job_are_joined(new_job):
    job, port = new_job().write(HANG, READY + TORCH + JOINED), free_port()
    for node in range(2):
        options = ["--nnodes=2", f"--node-rank={node}", "--master-addr=127.0.0.1"]
        job.start(torchrun(1, *options, f"--master-port={port}"))
    assert_found_from(job.wait_ready(2), [job.pid])


@pytest.mark.long
def test_two_jobs_under_one_shell_stay_apart(new_job):
    job = new_job().write(
        """
        ready()
        if os.environ["HANGS"] and rank == 1:
            time.sleep(1000)  # culprit
        while True:
            dist.barrier()
            time.sleep(0.01)
        """,
        READY + TORCH + JOINED,
    )
    launch = f"{PYTHON} {JOBS / 'fork_ranks.py'} train.py 2"
    both = f"HANGS=1 MASTER_PORT={free_port()} {launch} & HANGS= {launch} & wait"
    job.start(["sh", "-c", both], meeting_point()).wait_ready(4)
    hung, healthy = (
        [p.pid for p in job.processes() if p.environ().get("HANGS") == v] for v in ("1", "")
    )
    assert_found_from(job, [hung[-1]])
    assert sorted(process["pid"] for process in job.saved_processes()) == hung
    assert job.diagnose(pid=healthy[0]).status == "healthy"

    refusal = job.attach()
    assert (refusal.returncode, refusal.stdout) == (2, "")
    assert "2 separate jobs" in refusal.stderr
    assert f"hangscope attach {hung[1]}" in refusal.stderr


@needs("mpirun")
@pytest.mark.long
def test_mpirun(new_job):
    job = new_job().write(HANG, READY + TORCH + joined_by("os.environ['OMPI_COMM_WORLD_RANK']", 2))
    options = ["--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-np", "2"]
    job.start(["mpirun", *options, PYTHON, "train.py"], meeting_point()).wait_ready(2)
    assert_found_from(job, [job.pid, job.processes()[-1].pid])


@pytest.mark.extended
@needs_root
@needs("slurmctld", "slurmd", "srun", "munged", "ip")
@pytest.mark.parametrize("through_torchrun", [False, True])
def test_slurm_from_srun_and_from_a_task(new_job, through_torchrun):
    inside, variables = start_cluster(new_job())
    if through_torchrun:
        prelude, command = JOINED, ["-n1", *torchrun(2)]
    else:
        prelude, command = joined_by("os.environ['SLURM_PROCID']", 2), ["-N2", PYTHON, "train.py"]
    job = new_job().write(HANG, READY + TORCH + prelude)
    job.start([*inside, "srun", "--unbuffered", *command], {**variables, **meeting_point()})
    job.wait_ready(2)
    assert_found_from(job, [job.pid, int(job.output.split(" is ready")[0].split()[-1])])


@needs_root
@needs("unshare")
def test_a_job_in_a_container_with_its_own_pids_and_files(new_job):
    job = new_job().write(HANG, READY + TORCH + JOINED)
    (job.folder / "private").mkdir()
    program = f"{job.folder}/private/train.py"
    inside = f"mount -t tmpfs none private && cp train.py private && {PYTHON} {JOBS}/fork_ranks.py {program} 2"  # noqa: E501
    container = ["unshare", "--pid", "--fork", "--mount", "--mount-proc"]
    job.start([*container, "sh", "-c", inside], meeting_point()).wait_ready(2)
    report = job.attach(pid=job.processes()[-1].pid).stdout
    assert "rank 1 is sleeping" in report
    assert f"{job.line()} | time.sleep(1000)" in report
    assert "gap:" not in report
