"""Capturing a job on many hosts, over real ssh and through stand-ins for kubectl and gcloud."""

import json
import os
import shutil
import signal
import sys
import time

import pytest
from accelerators import ASKS_FOR_DEVICES, OFFLINE, tpu_variables
from catalogue.diverged.kinds import EARLY_RETURN
from harness import (
    HANGSCOPE,
    JOINED,
    PYTHON,
    READY,
    TORCH,
    Job,
    Verdict,
    hangscope,
    torchrun,
    wait_until,
    watchdog,
)
from network import Network, address, needs_network

pytestmark = needs_network
SELECTOR = ("--k8s", "app in (train,eval)", "--namespace", "team")
HANG = """
    dist.barrier()
    ready()
    if rank == 3:
        time.sleep(1000)  # culprit
    dist.all_reduce(x)
"""


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    job = Job(tmp_path_factory.mktemp("network"))
    try:
        yield Network(job, 5)
    finally:
        job.end()


@pytest.fixture(scope="module")
def hung(network, tmp_path_factory):
    """Two ranks on each of n1 and n2. Tests with jobs of their own use the other hosts."""
    job = Job(tmp_path_factory.mktemp("hung")).write(HANG, READY + TORCH + JOINED)
    try:
        settings = {"n2": {"NCCL_ALGO": "Tree"}}
        yield network.launch(job, ["n1", "n2"], 2, env=settings).wait_ready(4)
    finally:
        job.end()


@pytest.fixture(autouse=True)
def mended(network):
    yield
    network.mend()


def assert_blames_rank_3(verdict, job, host="n2"):
    assert verdict.blames == ("rank-absent", {3: job.line()})
    assert verdict.cause["culprits"][0]["host"] == host
    assert (verdict.exit_code, verdict.cause["waiting_ranks"]) == (1, [0, 1, 2])


def collectors(network):
    lines = (line for name in network.names for line in network.commands(name))
    return [line for line in lines if any(w in line for w in ("--serve", "unwinder", "py-spy"))]


def test_finds_the_culprit_whatever_the_other_hosts_do(network, hung, new_job):
    network.drop("n3", "tcp dport 22 reject with tcp reset")
    network.drop("n4", "tcp dport 22 drop")
    bystander = new_job().write("ready(); time.sleep(1000)")
    bystander.script.rename(bystander.folder / "monitor.py")
    for name in ("n1", "n5"):
        bystander.start([*network.on(name, bystander.folder), PYTHON, "monitor.py"])
    bystander.wait_ready(2)
    verdict = network.diagnose("--hosts", "n[1-6]", "--host-timeout", 10)

    assert_blames_rank_3(verdict, hung)
    assert "NCCL_ALGO is Tree on n2, but unset on n1" in verdict.cause["evidence"]
    assert [difference["name"] for difference in verdict.cause["differences"]] == ["NCCL_ALGO"]
    assert [gap.partition(";")[0] for gap in verdict.json["gaps"]] == [
        "n3: connection refused",
        "n4: connection timed out",
        "n6: no route to host",
    ]
    saved = network.job.saved_processes()
    assert "monitor.py" not in str(saved)
    ranks = [process for process in saved if process["role"] == "rank"]
    assert sorted((p["rank"], p["host"]) for p in ranks) == [
        *zip(range(4), ["n1"] * 2 + ["n2"] * 2, strict=True)
    ]
    assert all("native" in process["threads"][0] for process in ranks)
    assert Verdict(hangscope("analyze", network.job.out, "--json")).json == verdict.json
    assert collectors(network) == []


@pytest.mark.extended
def test_compares_the_variables_of_ranks_on_different_hosts(network, new_job):
    job = new_job().write(EARLY_RETURN.program, READY + TORCH + JOINED)
    network.launch(job, ["n3", "n4", "n5"]).wait_ready(3)
    verdict = network.diagnose("--hosts", "n[3-5]", "--no-native")
    assert EARLY_RETURN.judge(verdict) == "right", verdict


@pytest.mark.long
def test_a_hostfile_with_two_names_for_one_host(network, hung, tmp_path):
    (tmp_path / "hosts").write_text("# the job\nn1 slots=2\n\nn2:2\nalias1\n")
    verdict = network.diagnose("--hostfile", tmp_path / "hosts", "--no-native")
    assert_blames_rank_3(verdict, hung)
    assert (len(network.job.saved_processes()), verdict.gaps) == (6, "")


@pytest.mark.long
def test_a_host_that_does_not_answer_is_the_suspect(network, hung):
    network.drop("n2", "tcp dport 22 drop")
    verdict = network.diagnose("--hosts", "n[1-2]", "--host-timeout", 6, "--duration", 0)
    assert (verdict.status, verdict.cause["confidence"]) == ("hang", "possible")
    assert verdict.cause["summary"] == "ranks 0-1 wait for ranks 2-3, and n2 did not answer"
    assert [(c["rank"], c["host"]) for c in verdict.cause["culprits"]] == [(2, "n2"), (3, "n2")]


def test_says_how_to_provide_a_missing_hangscope(network, hung):
    refusal = network.attach("--hosts", "n[1-2]", "--remote-command", "/no/where/hangscope")
    assert (refusal.returncode, refusal.stdout) == (2, "")
    assert "n[1-2]: hangscope was not found" in refusal.stderr
    assert "--remote-command" in refusal.stderr


def test_a_pattern_never_reaches_a_shell(network, hung):
    pattern = f"'; touch {network.folder}/a; $(touch {network.folder}/b) `id` %h \""
    refusal = network.attach("--hosts", "n1", "--match", pattern)
    assert "no Python program on n1 matches" in refusal.stderr
    assert not {"a", "b"} & set(os.listdir(network.folder))


@pytest.mark.long
def test_lists_the_jobs_that_fit_and_takes_the_one_that_matches(network, hung, new_job):
    other = new_job().write("ready(); time.sleep(1000)")
    other.script.rename(other.folder / "other.py")
    variables = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "n2", "MASTER_PORT": "1"}
    other.start([*network.on("n2", other.folder), PYTHON, "other.py"], variables).wait_ready(1)
    switches = other.processes()[-1].num_ctx_switches()
    refusal = network.attach("--hosts", "n[1-2]")
    assert refusal.returncode == 2
    assert "on n[1-2] (ranks 0-3, meeting at 192.0.2.1:29500)" in refusal.stderr
    assert "other.py` on n2 (rank 0" in refusal.stderr
    assert "--match" in refusal.stderr
    assert_blames_rank_3(network.diagnose("--hosts", "n[1-2]", "--match", r"train\.py"), hung)
    assert other.processes()[-1].num_ctx_switches() == switches  # a pause would have woken it


@pytest.mark.parametrize(
    ("where", "number"),
    [
        (("--hosts", "n[1-2]"), signal.SIGINT),
        pytest.param(("--hosts", "n[1-2]"), signal.SIGKILL, marks=pytest.mark.long),
        pytest.param(SELECTOR, signal.SIGINT, marks=pytest.mark.long),
        pytest.param(
            ("--tpu", "slice-2", "--zone", "here-1a"), signal.SIGINT, marks=pytest.mark.long
        ),
    ],
)
def test_ctrl_c_during_a_pause_leaves_nothing_behind(network, hung, new_job, where, number):
    attach = new_job().start([*network.head, *HANGSCOPE, "attach", *where], network.environment)
    wait_until(lambda: "unwinder" in str(collectors(network)), "a pause")
    os.killpg(attach.pid, number)
    assert attach.exit_code() in (128 + number, -number)
    wait_until(lambda: not collectors(network) and not attach.processes(), "all to end", 20)
    assert attach.output == ""
    assert not {p.status() for p in hung.processes()} & {"stopped", "tracing-stop"}


@pytest.mark.long
def test_through_a_gateway_and_past_a_dead_one(network, hung, tmp_path):
    network.drop("n2", "ip saddr 192.0.2.254 drop")  # only the gateway reaches it
    shutil.copy(network.folder / "clush.conf", tmp_path)
    (tmp_path / "topology.conf").write_text("[routes]\nhead: n3,n4\nn3: n2\nn4: n1\n")
    network.drop("n4", "tcp dport 22 reject with tcp reset")
    # A gateway's own protocol is spoilt by a profile that prints.
    variables = {"CLUSTERSHELL_CFGDIR": str(tmp_path)}
    variables["CLUSTERSHELL_GW_PYTHON_EXECUTABLE"] = sys.executable
    profile = (network.folder / ".bashrc").rename(network.folder / "aside")
    try:
        verdict = network.diagnose("--hosts", "n[1-2]", "--no-native", env=variables)
    finally:
        profile.rename(network.folder / ".bashrc")
    assert_blames_rank_3(verdict, hung)
    assert (verdict.gaps, collectors(network)) == ("", [])


@pytest.mark.extended
def test_a_healthy_job_is_left_alone_until_a_link_is_cut(network, new_job):
    program = "dist.barrier(); ready()\nwhile True:\n    dist.all_reduce(x); time.sleep(0.02)"
    job = new_job().write(program, READY + TORCH + JOINED)
    network.launch(job, ["n3", "n4"]).wait_ready(2)
    assert network.diagnose("--hosts", "n[3-4]").status == "healthy"
    assert "native" not in str(network.job.saved_processes())

    network.drop("n3", f"ip saddr {address('n4')} drop")
    verdict = network.diagnose("--hosts", "n[3-4]")
    assert verdict.blames == ("collective-stalled", {})
    assert (verdict.cause["confidence"], verdict.cause["waiting_ranks"]) == ("likely", [0, 1])
    assert "between n3 and n4" in verdict.cause["summary"]


@pytest.mark.long
def test_a_host_on_which_the_job_was_never_started(network, new_job):
    job = new_job().write("ready(); dist.init_process_group('gloo')", READY + TORCH)
    network.launch(job, ["n3"], 2, size=4).wait_ready(2)
    verdict = network.diagnose("--hosts", "n[3-4]")
    assert verdict.blames == ("rendezvous-incomplete", {2: None, 3: None})
    assert (verdict.status, verdict.cause["confidence"]) == ("hang", "likely")
    assert "n4 runs no such program" in verdict.cause["summary"]


@pytest.mark.long
def test_a_host_whose_programs_cannot_be_read_is_not_said_to_lack_the_job(network, hung, tmp_path):
    (tmp_path / "stuck.py").write_text(
        "import socket, time, hangscope.cli, hangscope.collectors.live.table as d\n"
        "if socket.gethostname() == 'n2':\n"
        "    d._DEADLINE = d._SECOND_DEADLINE = 0.1; d.inspect = lambda _: time.sleep(100)\n"
        "hangscope.cli.main()\n"
    )
    command = f"{sys.executable} {tmp_path}/stuck.py"
    verdict = network.diagnose("--hosts", "n[1-2]", "--remote-command", command, "--no-native")
    assert verdict.status == "inconclusive"
    assert "may be the job's, and reading it got no answer" in verdict.gaps


@pytest.mark.long
def test_a_host_that_falls_silent_in_mid_capture(network, hung, new_job):
    words = ["attach", "--hosts", "n[1-2]", "--duration", 3, "--host-timeout", 8, "--json"]
    with open(hung.folder / "verdict", "w") as file:
        attach = new_job()
        attach.start([*network.head, *HANGSCOPE, *words], network.environment, stdout=file)
    wait_until(lambda: "unwinder" in str(network.commands("n2")), "the last stage")
    network.drop("n2", "ip daddr 192.0.2.254 drop", hook="output")
    assert attach.exit_code() == 1
    verdict = json.loads((hung.folder / "verdict").read_text())
    assert verdict["findings"][0]["culprits"][0]["rank"] == 3
    assert verdict["gaps"][0].startswith("n2: only its first samples came (no answer in 8 s)")


def lose_a_host_while_it_samples(network, new_job, folder, *hosts):
    words = ["attach", "--hosts", ",".join(hosts), "--duration", 14, "--host-timeout", 5, "--json"]
    with open(folder / "verdict", "w") as file:
        attach = new_job()
        attach.start([*network.head, *HANGSCOPE, *words], network.environment, stdout=file)
    wait_until(lambda: "--serve" in str(network.commands(hosts[1])), "its collector")
    time.sleep(9)
    network.drop(hosts[1], "ip daddr 192.0.2.0/24 drop", hook="output")
    assert attach.exit_code() == 1
    verdict = json.loads((folder / "verdict").read_text())
    assert f"{hosts[1]}: only its first samples came" in str(verdict["gaps"])
    return verdict["findings"][0]["culprits"]


@pytest.mark.extended
def test_a_host_that_is_lost_keeps_the_samples_that_it_had_sent(network, hung, new_job):
    (culprit,) = lose_a_host_while_it_samples(network, new_job, hung.folder, "n1", "n2")
    assert (culprit["rank"], culprit["line"]) == (3, hung.line())


@pytest.mark.long
def test_the_samples_of_a_lost_host_do_not_show_that_it_still_advances(network, new_job):
    program = "ready()\nwhile True: dist.barrier(); time.sleep(0.05)"
    job = new_job().write(program, READY + TORCH + JOINED)
    network.launch(job, ["n3", "n4"], 1).wait_ready(2)
    (culprit,) = lose_a_host_while_it_samples(network, new_job, job.folder, "n3", "n4")
    assert (culprit["rank"], culprit["line"]) == (1, None)


def test_kubernetes(network, hung):
    assert "no pod matches app=x" in network.attach("--k8s", "app=x").stderr
    verdict = network.diagnose(*SELECTOR, "--container", "pytorch", "--no-native")
    assert_blames_rank_3(verdict, hung)
    assert verdict.gaps.startswith("n9: has not started")


@pytest.mark.long
def test_a_pod_that_was_killed_is_the_culprit(network, hung):
    killed = {"name": "pytorch", "state": {"terminated": {"reason": "OOMKilled", "exitCode": 137}}}
    pods = {"n1": {"phase": "Running"}, "n2": {"phase": "Failed", "containerStatuses": [killed]}}
    verdict = network.diagnose(*SELECTOR, "--no-native", env={"STAND_IN_PODS": json.dumps(pods)})
    assert (verdict.status, verdict.blames) == ("hang", ("rank-exited", {2: None, 3: None}))
    assert verdict.cause["summary"].endswith("n2 has failed (OOMKilled, exit code 137)")
    assert "memory limit" in verdict.cause["help"][0]


def test_cloud_tpu(network, hung):
    assert "NOT_FOUND" in network.attach("--tpu", "typo", "--zone", "here-1a").stderr
    network.drop("n3", "tcp dport 22 reject with tcp reset")
    options = ["--zone", "here-1a", "--transport-option=--internal-ip", "--host-timeout", 8]
    verdict = network.diagnose("--tpu", "slice-4", *options, "--no-native")
    assert_blames_rank_3(verdict, hung, "worker-1")
    assert [gap.partition(";")[0] for gap in verdict.json["gaps"]] == [
        "worker-2: connection refused"
    ]


@pytest.mark.long
@pytest.mark.parametrize("name", ["only-1,only-2", "pair"])
def test_the_private_slices_of_one_job(network, hung, name):
    options = ["--zone", "here-1a", "--transport-option=--tunnel-through-iap", "--no-native"]
    assert_blames_rank_3(network.diagnose("--tpu", name, *options), hung, "only-2-worker-0")


@pytest.mark.long
def test_a_tpu_host_on_which_the_program_was_never_started(network, new_job):
    job = new_job().write(ASKS_FOR_DEVICES)
    variables = {**tpu_variables(job.folder), "TPU_ACCELERATOR_TYPE": "v4-16", "TPU_WORKER_ID": "0"}
    job.start([*network.on("n1", job.folder), *OFFLINE, PYTHON, "train.py", "--on-tpu"], variables)
    job.wait_ready(1)
    verdict = network.diagnose("--tpu", "slice-2", "--zone", "here-1a", "--match", "on-tpu")
    assert (verdict.cause["code"], verdict.cause["confidence"]) == ("tpu-init-wait", "confirmed")
    assert verdict.cause["summary"].endswith("worker-1 runs no such program")


@pytest.mark.long
def test_torchrun_under_a_watchdog_on_each_host(network, new_job):
    job = new_job().write(HANG, READY + TORCH + JOINED)
    for index, name in enumerate(("n3", "n4")):
        place = ["--nnodes=2", f"--node-rank={index}", f"--master-addr={address('n3')}"]
        command = [
            *network.on(name, job.folder),
            *watchdog("--timeout", 1000),
            *torchrun(2, *place),
        ]
        job.start(command, {"GLOO_SOCKET_IFNAME": "eth0"})
    job.wait_ready(4, 300)
    verdict = network.diagnose("--hosts", "n[3-4]")
    assert_blames_rank_3(verdict, job, "n4")
    assert verdict.gaps == ""


@pytest.mark.long
def test_a_jax_process_that_does_not_come_to_a_barrier(network, new_job):
    job = new_job().write(f"""
        import jax
        from jax.experimental import multihost_utils
        jax.distributed.initialize("{address("n3")}:1234", 2, int(sys.argv[1]))
        multihost_utils.sync_global_devices("start")
        ready()
        if jax.process_index() == 1:
            time.sleep(1000)  # culprit
        multihost_utils.sync_global_devices("end")
    """)
    for index, name in enumerate(("n3", "n4")):
        command = [*network.on(name, job.folder), PYTHON, "train.py", index]
        job.start(command, {"JAX_PLATFORMS": "cpu"})
    job.wait_ready(2)
    verdict = network.diagnose("--hosts", "n[3-4]")
    assert verdict.blames == ("rank-absent", {1: job.line()})
    assert verdict.cause["culprits"][0]["host"] == "n4"


@pytest.mark.long
def test_a_host_that_dies_under_a_running_job(network, new_job):
    program = "dist.barrier(); ready()\nwhile True:\n    dist.all_reduce(x); time.sleep(rank / 2)"
    job = new_job().write(program, READY + TORCH + JOINED)
    network.launch(job, ["n3", "n4", "n5"]).wait_ready(3)
    network.drop("n4", "drop")
    verdict = network.diagnose("--hosts", "n[3-5]", "--host-timeout", 10)
    assert (verdict.status, verdict.blames) == ("hang", ("rank-absent", {1: None}))
    assert verdict.cause["summary"].endswith("n4 did not answer")


@pytest.mark.long
def test_names_the_rank_that_slows_a_job(network, new_job):
    program = """
        for step in range(10**6):
            step == 12 and ready()
            time.sleep(0.2 * (rank == 2))  # culprit
            time.sleep(0.2)
            dist.all_reduce(x)
    """
    job = new_job().write(program, READY + TORCH + JOINED)
    network.launch(job, ["n4", "n5"], 2).wait_ready(4)
    verdict = network.diagnose("--hosts", "n[4-5]")
    assert (verdict.blames, verdict.gaps) == (("slow-rank", {2: job.line()}), "")
    assert verdict.json["job"]["hosts"] == ["n4", "n5"]
