"""The job starts, and in its own environment, whatever that would do to hangscope."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from harness import HANGSCOPE, PYTHON, needs

COMMAND = str(Path(sys.executable).with_name("hangscope"))
DEADLOCK = "import threading\nwith (lock := threading.Lock()):\n    lock.acquire()"


def run(*command, start=(COMMAND,), options=(), cwd=None, **variables):
    words = [*start, "run", *options, "--", *command]
    environment = {**os.environ, **{name: str(value) for name, value in variables.items()}}
    return subprocess.run(
        words, capture_output=True, text=True, env=environment, cwd=cwd, timeout=120
    )


@pytest.fixture
def broken_packages(tmp_path):
    """As those that were built for another Python look."""
    for name in ("msgspec", "psutil", "click"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "__init__.py").write_text("from ._core import *")
    return tmp_path


def test_the_jobs_sitecustomize_runs_once(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('mine')")
    result = run(PYTHON, "-c", "pass", PYTHONPATH=tmp_path)
    assert (result.stdout, result.stderr) == ("mine\n", "")


@pytest.mark.extended
@pytest.mark.parametrize("start", [[COMMAND], HANGSCOPE], ids=["command", "module"])
def test_the_jobs_packages_do_not_hide_ours(broken_packages, new_job, start):
    command = [*start, "run", "--on-stall", "kill", "--", PYTHON, "train.py"]
    job = new_job().write(DEADLOCK).start(command, {"PYTHONPATH": str(broken_packages)})
    assert (job.exit_code(), "hang[lock-deadlock]" in job.output) == (124, True)
    assert "gap:" not in job.output


def test_pythonhome_is_the_jobs_alone():
    result = run("sh", "-c", "echo $PYTHONHOME", PYTHONHOME="/nowhere")
    assert (result.stdout, result.stderr, result.returncode) == ("/nowhere\n", "", 0)


@needs("bash")
def test_the_environment_arrives_whole():
    odd = {"a.b": "1", "BASH_FUNC_module%%": "() {  echo hi\n}", "LINES_": "a\nb", "LC_ALL": "C"}
    seen = run("env", "-0", **odd).stdout.split("\0")[:-1]
    arrived = dict(entry.split("=", 1) for entry in seen)
    for name in ("PYTHONPATH", "HANGSCOPE_CHANNEL"):
        arrived.pop(name)
    assert arrived == {k: v for k, v in {**os.environ, **odd}.items() if k != "PYTHONPATH"}


def test_the_job_runs_though_hangscope_is_broken(broken_packages):
    # `python -m` looks in the working folder first.
    result = run("sh", "-c", "echo ran; exit 7", start=HANGSCOPE, cwd=broken_packages)
    assert (result.stdout, result.returncode) == ("ran\n", 7)
    assert result.stderr.startswith("hangscope: the job runs unwatched (ModuleNotFoundError")


def test_the_job_runs_though_out_is_no_folder(tmp_path):
    (tmp_path / "file").touch()
    assert run("echo", "ran", options=["--out", tmp_path / "file"]).stdout == "ran\n"
