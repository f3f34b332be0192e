"""attach --slurm and the watchdog, on a real Slurm cluster of two nodes."""

import os
import shlex
import shutil
import signal
import subprocess
from pathlib import Path
from textwrap import dedent

import pytest
from harness import (
    HANGSCOPE,
    JOINED,
    PYTHON,
    READY,
    TORCH,
    Job,
    Verdict,
    hangscope,
    meeting_point,
    needs,
    needs_root,
    wait_until,
    watchdog,
)
from network import hiding
from slurm import start_cluster

pytestmark = [needs_root, needs("slurmctld", "slurmd", "srun", "munged", "ip")]
HANG = """
    dist.barrier()
    ready()
    if rank == 1:
        time.sleep(1000)  # culprit
    dist.all_reduce(x)
"""
AS_TASK = "os.environ.update(RANK=os.environ['SLURM_PROCID'], WORLD_SIZE='2'); " + JOINED


class Cluster:
    def __init__(self, job, **settings):
        self.job = job
        self.inside, self.variables = start_cluster(job, **settings)
        self.variables["XDG_CACHE_HOME"] = str(job.folder / "cache")

    def srun(self, job, *words):
        command = [*self.inside, "srun", "--unbuffered", "--oversubscribe", *words]
        return job.start(command, {**self.variables, **meeting_point()})

    def ask(self, *words):
        environment = {**os.environ, **self.variables}
        return subprocess.check_output([*self.inside, *words], env=environment, text=True).split()

    def id_of(self, name):
        return wait_until(lambda: self.ask("squeue", "-h", f"--name={name}", "-o%A"), name)[0]

    def attach(self, *options):
        words = ["attach", "--out", self.job.out, "--slurm", *options]
        return hangscope(*words, prefix=self.inside, env=self.variables)

    def attach_in_one_step(self, *options):
        program = "import hangscope.collectors.hosts.slurm as s, hangscope.cli as c"
        command = [*self.inside, HANGSCOPE[0], "-c", f"{program}; s.MOST_STEPS = 1; c.main()"]
        command += ["attach", "--json", "--out", self.job.out, "--slurm", *options]
        environment = {**os.environ, **self.variables}
        return Verdict(subprocess.run(command, env=environment, capture_output=True, text=True))

    def collectors(self):
        return self.ask("squeue", "-h", "--steps", "-o%j").count("hangscope")

    def daemon(self, node):
        return next(p for p in self.job.started if p.args[-2:] == ["-N", node])


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    job = Job(tmp_path_factory.mktemp("slurm"))
    try:
        yield Cluster(job)
    finally:
        job.end()


@pytest.fixture(scope="module")
def hung(cluster, tmp_path_factory):
    job = Job(tmp_path_factory.mktemp("hung")).write(HANG, READY + TORCH + AS_TASK)
    try:
        cluster.srun(job, "--job-name=hung", "-N2", PYTHON, "train.py").wait_ready(2)
        job.id = cluster.id_of("hung")
        yield job
    finally:
        job.end()


def assert_blames_node_b(verdict, job):
    assert (verdict.blames, verdict.gaps) == (("rank-absent", {1: job.line()}), "")
    assert verdict.cause["culprits"][0]["host"] == "b"


def test_captures_the_job_and_not_its_neighbour(cluster, hung, new_job):
    neighbour = new_job().write("ready(); time.sleep(1000)")
    cluster.srun(neighbour, "-N2", PYTHON, "train.py").wait_ready(2)
    assert_blames_node_b(Verdict(cluster.attach(hung.id, "--json")), hung)
    ranks = [(p["rank"], p["host"]) for p in cluster.job.saved_processes() if p["role"] == "rank"]
    assert sorted(ranks) == [(0, "a"), (1, "b")]
    wait_until(lambda: not cluster.collectors(), "the steps to end")
    assert hung.started[0].poll() is None


@pytest.mark.extended
def test_a_job_with_the_same_number_in_another_cluster_is_left_out(cluster, hung, new_job):
    place = {"SLURM_CLUSTER_NAME": "other", "SLURMD_NODENAME": "a", "SLURM_JOB_ID": hung.id}
    task = {"RANK": "0", "WORLD_SIZE": "2", **meeting_point(), **place}
    twin = new_job().write("ready(); time.sleep(1000)")
    twin.start([*cluster.inside, PYTHON, "train.py"], task).wait_ready(1)
    assert_blames_node_b(Verdict(cluster.attach(hung.id, "--json")), hung)


@pytest.mark.extended
def test_tasks_that_have_none_of_slurms_variables(cluster, new_job):
    job = new_job().write("import torch; ready(); os.read(os.pipe()[0], 1)  # culprit")
    clean = ["env", "-i", PYTHON, "train.py"]
    cluster.srun(job, "--job-name=clean", "-N1", *clean).wait_ready(1)
    cluster.attach(number := cluster.id_of("clean"))
    cluster.ask("scancel", number)
    assert "train.py" in str(cluster.job.saved_processes())


def test_refusals(cluster, hung):
    assert "Invalid job id" in cluster.attach(4711).stderr
    assert "is no Slurm job id" in cluster.attach("1;id").stderr
    absent = cluster.attach(hung.id, "--remote-command", "/no/where")
    assert (absent.returncode, "a, b: hangscope was not found" in absent.stderr) == (2, True)


@pytest.mark.long
def test_a_node_that_does_not_answer_is_the_suspect(cluster, hung):
    cluster.daemon("b").send_signal(signal.SIGSTOP)
    try:
        verdict = Verdict(cluster.attach(hung.id, "--json", "--host-timeout", 10))
    finally:
        cluster.daemon("b").send_signal(signal.SIGCONT)
    assert verdict.cause["summary"] == "rank 0 waits for rank 1, and b did not answer"
    wait_until(lambda: not cluster.collectors(), "the steps to end")


@pytest.mark.long
@pytest.mark.parametrize("is_dead", [False, True])
def test_a_step_on_many_nodes_is_split_if_one_is_dead(cluster, hung, is_dead):
    cluster.daemon("a").send_signal(signal.SIGSTOP if is_dead else signal.SIGCONT)
    try:
        verdict = cluster.attach_in_one_step(hung.id)
    finally:
        cluster.daemon("a").send_signal(signal.SIGCONT)
    if is_dead:
        assert "a: " in verdict.gaps
        assert "b" in {process["host"] for process in cluster.job.saved_processes()}
    else:
        assert_blames_node_b(verdict, hung)
    wait_until(lambda: not cluster.collectors(), "the steps to end")


@pytest.mark.long
def test_ctrl_c_leaves_no_step(cluster, hung, new_job):
    words = [*HANGSCOPE, "attach", "--slurm", hung.id, "--duration", 100]
    attach = new_job().start([*cluster.inside, *words], cluster.variables)
    wait_until(lambda: cluster.collectors() == 2, "the steps")
    os.killpg(attach.pid, signal.SIGINT)
    assert attach.exit_code() == 130
    wait_until(lambda: not (cluster.collectors() or attach.processes()), "the steps to end")
    assert hung.started[0].poll() is None


@pytest.mark.long
@pytest.mark.parametrize("shape", ["torchrun on each node", "two tasks on one node"])
def test_the_watchdogs_of_a_step_make_one_report(cluster, new_job, shape):
    run = watchdog("--timeout", 4, "--on-stall", "kill", "--grace", 2)
    if shape == "torchrun on each node":
        job = new_job().write(HANG, READY + TORCH + JOINED)
        torchrun = f"{PYTHON} -m torch.distributed.run --nnodes=2 --node-rank=$SLURM_NODEID"
        line = f"exec {torchrun} --master-addr=127.0.0.1 --master-port=$MASTER_PORT train.py"
        cluster.srun(job, "-N2", *run, "sh", "-c", line)
    else:
        job = new_job().write(HANG, READY + TORCH + AS_TASK)
        cluster.srun(job, "--nodelist=b", "-n2", *run, PYTHON, "train.py")
    assert job.exit_code(180) == 124, job.output
    assert (len(job.incidents), job.output.count("hang[")) == (1, 1), job.output
    assert_blames_node_b(job.latest_incident(), job)


@pytest.mark.parametrize(
    "has_sbcast",
    [pytest.param(True, marks=pytest.mark.extended), pytest.param(False, marks=pytest.mark.long)],
)
def test_nodes_that_are_bare_and_numbered_out_of_order(new_job, tmp_path, has_sbcast):
    cluster = Cluster(new_job(), nodes=("b", "a"), on_node=hiding(tmp_path))
    sbcast = shutil.which("sbcast") if has_sbcast else "false"
    (tmp_path / "sbcast").write_text(f'#!/bin/sh\n{sbcast} "$@" && touch {tmp_path}/used')
    (tmp_path / "sbcast").chmod(0o755)
    cluster.variables["PATH"] = f"{tmp_path}:{os.environ['PATH']}"
    program = "rank == 1 and print('culprit on', os.environ['SLURMD_NODENAME'])\n" + dedent(HANG)
    job = new_job().write(program, READY + TORCH + AS_TASK)
    cluster.srun(job, "--job-name=hung", "-N2", PYTHON, "-u", "train.py").wait_ready(2)
    verdict = cluster.attach_in_one_step(cluster.id_of("hung"))
    assert (verdict.blames, verdict.gaps) == (("rank-absent", {1: job.line()}), "")
    assert f"culprit on {verdict.cause['culprits'][0]['host']}" in job.output
    assert (tmp_path / "used").exists() == has_sbcast
    folders = [Path(f"/proc/{cluster.daemon(node).pid}/root/tmp") for node in "ab"]
    wait_until(lambda: not any(any(f.glob("hangscope-*")) for f in folders), "their removal", 10)


@pytest.mark.long
@pytest.mark.skipif(not os.access("/sys/fs/cgroup/devices", os.W_OK), reason="needs cgroup v1")
@pytest.mark.parametrize("wish", ["--gres=gpu:2", "--gpus-per-task=1", "--gpus=4"])
def test_collectors_may_open_the_jobs_gpus(new_job, wish):
    cluster, job = Cluster(new_job(), gpus=2, constrained=True), new_job()
    job.write("ready(); time.sleep(1000)")
    cluster.srun(job, "--job-name=hung", "-N2", "-n4", wish, PYTHON, "train.py").wait_ready(4)
    devices = " ".join(f"{cluster.job.folder}/gpu{index}" for index in range(2))
    probe = f"head -qc1 {devices} | wc -c >>{job.folder}/opened; {shlex.join(HANGSCOPE)}"
    number = cluster.id_of("hung")
    verdict = Verdict(cluster.attach(number, "--json", "--remote-command", probe))
    assert (verdict.gaps, (job.folder / "opened").read_text().split()) == ("", ["2", "2"])
    cluster.attach(number, "--remote-command", probe, "--transport-option=--gres=none")
    assert (job.folder / "opened").read_text().split()[2:] == ["0", "0"]
