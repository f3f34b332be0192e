"""The real JAX on a stand-in for libtpu, with no network but loopback."""

import re
import signal

import pytest
from accelerators import OWN_FILES, V4_32, needs_namespaces, start_on_tpu
from harness import PYTHON, watchdog


@needs_namespaces
def test_one_host_of_a_slice_is_told_to_start_the_others(new_job):
    job = start_on_tpu(new_job())
    verdict = job.diagnose()
    cause = verdict.cause
    assert (verdict.exit_code, cause["code"]) == (1, "tpu-init-wait")
    assert [culprit["line"] for culprit in cause["culprits"]] == [job.line()]
    assert cause["summary"].endswith("this is 1 of 4 hosts of a v4-32")
    assert cause["confidence"] == "possible"
    assert any(
        re.fullmatch(r"it has waited [\d.]+ s, on worker 0", line) for line in cause["evidence"]
    )
    assert re.search(r"--worker=all --command='python\S* train.py'", cause["help"][0])


@pytest.mark.extended
@needs_namespaces
def test_ctrl_c_ends_the_wait_under_the_watchdog(new_job):
    # A shell that runs the tests in the background has them ignore SIGINT.
    prefix = ["env", "--default-signal=INT", *watchdog("--timeout", "2", "--grace", "1")]
    job = start_on_tpu(new_job(), {}, prefix=prefix)
    job.wait_for("hang[tpu-init-wait]")
    job.started[0].send_signal(signal.SIGINT)
    assert job.exit_code() == -signal.SIGINT
    assert job.processes() == []


@needs_namespaces
def test_the_watchdog_explains_a_start_that_failed_over_a_stale_lock_file(new_job):
    job = new_job().write("""
        open("/tmp/libtpu_lockfile", "w").close()
        raise RuntimeError("ABORTED: Internal error when accessing libtpu multi-process lockfile.")
    """)
    job.start([*OWN_FILES, *watchdog(), PYTHON, "train.py"])
    assert job.exit_code() == 1
    verdict = job.latest_incident()
    assert (verdict.status, verdict.cause["code"]) == ("failed", "tpu-in-use")
    assert verdict.cause["summary"].endswith("/tmp/libtpu_lockfile is stale")


@pytest.mark.quick_variants("exec flock")
@needs_namespaces
@pytest.mark.parametrize(
    ("hold", "path"),
    [
        ("exec flock --no-fork /tmp/libtpu_lockfile", "/tmp/libtpu_lockfile locked"),
        ("exec 3>/dev/accel0; exec", "/dev/accel0 open"),
    ],
)
def test_names_the_process_that_has_the_tpu(new_job, hold, path):
    holder, job = new_job(), new_job()
    holder.start([*OWN_FILES, "sh", "-c", f"{hold} sh -c 'echo is ready; exec sleep 600'"])
    inside = ["nsenter", "--mount", f"--wd={job.folder}", f"--target={holder.wait_ready(1).pid}"]
    cause = start_on_tpu(job, V4_32, prefix=inside).diagnose().cause
    assert cause["code"] == "tpu-in-use"
    assert f"pid {holder.pid} (sleep) holds it" in cause["summary"]
    assert f"that process has {path}" in cause["evidence"]
