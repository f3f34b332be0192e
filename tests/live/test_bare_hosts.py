"""Hosts on which nothing is installed: each hides this installation, and has a /tmp of its own."""

import os
import shutil
import signal
import sys
import sysconfig
from pathlib import Path

import pytest
from harness import HANGSCOPE, JOINED, READY, TORCH, Job, interpreter, wait_until
from network import Network, hiding, needs_network

from hangscope.collectors.bootstrap import packing

pytestmark = needs_network
HANG = """
    dist.barrier()
    ready()
    if rank == 1:
        time.sleep(1000)  # culprit
    dist.all_reduce(x)
"""
OFFLINE = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": "", "PIP_CONFIG_FILE": os.devnull}


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    """n1 keeps the installation."""
    job = Job(tmp_path_factory.mktemp("bare"))
    try:
        network = Network(job, 4)
        for name in network.names[1:]:
            network.run(name, *hiding(tmp_path_factory.getbasetemp()))
        yield network
    finally:
        job.end()


@pytest.fixture(scope="module")
def hung(network, tmp_path_factory):
    job = Job(tmp_path_factory.mktemp("hung")).write(HANG, READY + TORCH + JOINED)
    try:
        yield network.launch(job, ["n1", "n2", "n3"]).wait_ready(3)
    finally:
        job.end()


@pytest.fixture
def mounts(network):
    """Mounts something on n4 for one test."""
    targets = []

    def mount(*words):
        network.run("n4", "mount", *words)
        targets.append(words[-1])

    yield mount
    for target in reversed(targets):
        network.run("n4", "umount", "--lazy", target)


def leftovers(network):
    folders = (network.file(name, "/tmp") for name in network.names[1:])
    commands = [c for name in network.names for c in network.commands(name) if "collector" in c]
    return [*commands, *(path for folder in folders for path in folder.glob("hangscope-*"))]


def assert_whole(verdict, job, network, host="n2"):
    assert (verdict.blames, verdict.gaps) == (("rank-absent", {1: job.line()}), "")
    assert (verdict.cause["culprits"][0]["host"], verdict.cause["waiting_ranks"]) == (host, [0, 2])
    wait_until(lambda: not leftovers(network), "the collectors to leave", 10)


def without_system_python(mounts):
    for folder in ("/usr/bin", "/usr/local/bin"):
        for program in {path.resolve() for path in Path(folder).glob("python*")}:
            if program.is_relative_to("/usr"):
                mounts("--bind", os.devnull, program)


def test_the_collector_is_sent_with_no_index_at_hand(network, hung):
    assert_whole(network.diagnose("--hosts", "n[1-3]", env=OFFLINE), hung, network)
    ranks = [p["threads"][0] for p in network.job.saved_processes() if p["role"] == "rank"]
    assert [bool(thread["native"]) for thread in ranks] == [True] * 3


@pytest.mark.long
def test_through_a_tree(network, hung, tmp_path):
    shutil.copy(network.folder / "clush.conf", tmp_path)
    (tmp_path / "topology.conf").write_text("[routes]\nhead: n4\nn4: n[1-3]\n")
    variables = {
        "CLUSTERSHELL_CFGDIR": tmp_path,
        "CLUSTERSHELL_GW_PYTHON_EXECUTABLE": sys.executable,
    }
    profile = (network.folder / ".bashrc").rename(network.folder / "aside")
    try:
        for name in ("n2", "n3"):
            network.drop(name, "ip saddr 192.0.2.254 drop")
        assert_whole(network.diagnose("--hosts", "n[1-3]", env=variables), hung, network)
    finally:
        profile.rename(network.folder / ".bashrc")
        network.mend()


@pytest.mark.long
@pytest.mark.parametrize("lacking", ["", "sh"])
def test_pods(network, hung, lacking):
    pods = ", ".join(f'"n{number}": {{"phase": "Running"}}' for number in (1, 2, 3))
    variables = {"STAND_IN_PODS": f"{{{pods}}}", "STAND_IN_LACKS": lacking}
    where = ["--k8s", "app in (train,eval)", "--namespace", "team"]
    assert_whole(network.diagnose(*where, env=variables), hung, network)


@pytest.mark.long
def test_tpu_workers(network, hung):
    verdict = network.diagnose("--tpu", "slice-3", "--zone", "here-1a", "--duration", 10)
    assert_whole(verdict, hung, network, "worker-1")


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ("noexec", "noexec"),
        pytest.param("ro", "read-only", marks=pytest.mark.long),
        pytest.param("size=1m", "under 128 MB free", marks=pytest.mark.long),
    ],
)
def test_a_host_without_a_fit_folder_is_a_gap(network, hung, mounts, options, reason):
    for folder in ("/dev/shm", "/var/tmp"):
        mounts("-t", "tmpfs", "-o", options, "none", folder)
    network.run("n4", "mount", "-o", f"remount,{options}", "/tmp")
    try:
        verdict = network.diagnose("--hosts", "n[1-4]", "--no-native")
    finally:
        network.run("n4", "mount", "-o", "remount,rw,exec,size=1g", "/tmp")
    assert verdict.blames == ("rank-absent", {1: hung.line()})
    assert (
        f"n4: no folder can hold the collector (/tmp, /dev/shm, /var/tmp: {reason})" in verdict.gaps
    )


@pytest.mark.parametrize(
    ("minor", "gap"),
    [
        (9, "n4: its Python 3.9 is too old for the collector; put Python 3.10 or later on its"),
        (12, "n4: pip found no wheel of msgspec for its platform, cp312-"),
    ],
)
def test_a_host_whose_python_cannot_be_served_is_a_gap(network, hung, mounts, new_job, minor, gap):
    if not (python := interpreter(minor)) or sys.version_info.minor == minor:
        pytest.skip(f"needs Python 3.{minor}, beside another")
    without_system_python(mounts)
    job = new_job().write("ready(); time.sleep(1000)")
    job.start([*network.on("n4", job.folder), python, "train.py"]).wait_ready(1)
    verdict = network.diagnose("--hosts", "n[1-4]", "--no-native", env=OFFLINE)
    assert verdict.blames == ("rank-absent", {1: hung.line()})
    assert verdict.gaps.startswith(gap)


@pytest.mark.long
def test_a_host_that_has_only_the_jobs_python_of_another_version(network, mounts, new_job):
    if not (python := interpreter(13)):
        pytest.skip("needs Python 3.13")
    # Fetched beforehand, since the test's network leads nowhere.
    libc = os.confstr("CS_GNU_LIBC_VERSION").replace(" ", "-")
    platform = packing.Platform.parse(f"cp313 {os.uname().machine} {libc} 00000000")
    packing.pack(platform, network.folder / "cache" / "hangscope", native=True)
    without_system_python(mounts)
    job = new_job().write("""
        import threading
        lock = threading.Lock(); ready()
        with lock:
            lock.acquire()  # culprit
    """)
    job.start([*network.on("n4", job.folder), python, "train.py"]).wait_ready(1)
    verdict = network.diagnose("--hosts", "n4", "--match", "train", env=OFFLINE)
    assert (verdict.blames, verdict.gaps) == (("lock-deadlock", {None: job.line()}), "")
    assert network.job.saved_processes()[0]["threads"][0]["native"]


def test_ranks_in_containers_whose_python_is_the_only_one(network, mounts, new_job):
    """Each has a user namespace and a root of its own, as under pyxis and Apptainer."""
    without_system_python(mounts)
    job = new_job().write(HANG, READY + TORCH + JOINED)
    shown = {
        "/usr": "usr",
        sys.base_prefix: "py",
        sysconfig.get_path("purelib"): "site",
        ".": "job",
    }
    binds = "; ".join(
        f"mkdir root/{to}; mount --rbind {path} root/{to}" for path, to in shown.items()
    )
    enter = f"""
        set -e; mkdir -p root; mount -t tmpfs none root; {binds}
        for name in proc dev etc; do mkdir root/$name; mount --rbind /$name root/$name; done
        cd root; ln -s usr/bin usr/lib usr/lib64 .; mkdir old tmp; pivot_root . old; umount -l old
        export PYTHONPATH=/site LD_LIBRARY_PATH=/py/lib
        exec /py/bin/python3.{sys.version_info.minor} /job/train.py
    """
    for rank in range(2):
        variables = {"RANK": str(rank), "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}
        container = ["unshare", "--user", "--map-root-user", "--mount", "sh", "-c", enter]
        job.start([*network.on("n4", job.folder), *container], variables | {"MASTER_PORT": "2951"})
    job.wait_ready(2)
    verdict = network.diagnose("--hosts", "n4", env=OFFLINE)
    assert (verdict.blames, verdict.gaps) == (("rank-absent", {1: job.line()}), "")
    assert verdict.cause["culprits"][0]["file"] == "/job/train.py"
    assert all(process["threads"][0]["native"] for process in network.job.saved_processes())


@pytest.mark.parametrize("how", ["Ctrl+C", pytest.param("kill", marks=pytest.mark.long)])
def test_nothing_is_left_behind(network, hung, new_job, how):
    words = [*HANGSCOPE, "attach", "--hosts", "n[2-3]", "--duration", 100, "--no-native"]
    attach = new_job().start([*network.head, *words], network.environment)
    wait_until(lambda: any(network.file("n2", "/tmp").glob("*/bin/py-spy")), "the collector")
    if how == "kill":
        receivers = [p for p in network.processes("n2") if "-ISc" in p.cmdline()[:2]]
        min(receivers, key=lambda process: process.pid).kill()
    os.killpg(attach.pid, signal.SIGINT)
    assert attach.exit_code() == 130
    wait_until(lambda: not leftovers(network), "the collectors to leave", 20)
