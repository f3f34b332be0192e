"""Ctrl+C under `hangscope run`: a job that reacts is left alone, and one that cannot is ended."""

import os
import pty
import signal
import time

import pytest
from harness import JOINED, PYTHON, READY, TORCH, interpreter, needs, torchrun, watchdog

GRACE = ("--grace", 1)
SAVE = "time.sleep(5); print('saved', flush=True)"
REACTIONS = {
    "except": f"try:\n    ready(); time.sleep(1000)\nexcept KeyboardInterrupt:\n    {SAVE}",
    "handler": f"""
        import signal
        asked = []
        signal.signal(signal.SIGINT, lambda *_: asked.append(1))
        ready()
        while not asked:
            time.sleep(0.05)
        {SAVE}
    """,
    "ignores further ones": f"""
        import signal
        try:
            ready(); time.sleep(1000)
        except KeyboardInterrupt:
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            {SAVE}
    """,
}
# As a process does that waits in a TPU's or a GPU's driver.
IN_NATIVE_CODE = """
    import ctypes
    mutex, libc = ctypes.create_string_buffer(64), ctypes.CDLL(None)
    libc.pthread_mutex_lock(mutex)
    ready()
    libc.pthread_mutex_lock(mutex)
"""
DOES_NOTHING = "import signal; signal.signal(2, lambda *_: None); ready(); time.sleep(1000)"


@pytest.fixture
def on_terminal(new_job):
    """Starts a program under the watchdog, and returns it with its keyboard."""
    keyboard, terminal = pty.openpty()

    def start(program, grace=1):
        command = ["setsid", "--ctty", *watchdog("--grace", grace), PYTHON, "train.py"]
        job = new_job().write(program)
        return job.start(command, stdin=terminal, start_new_session=False), keyboard

    yield start
    os.close(keyboard)
    os.close(terminal)


@pytest.mark.quick_variants("handler")
@pytest.mark.parametrize("reaction", REACTIONS)
def test_a_job_that_reacts_finishes_its_checkpoint(script, reaction):
    job = script(REACTIONS[reaction], prefix=watchdog(*GRACE))
    os.killpg(job.pid, signal.SIGINT)
    assert (job.exit_code(), "saved" in job.output) == (0, True)
    assert "is left alone; a second Ctrl+C kills it" in job.output


@pytest.mark.extended
def test_a_shell_script_around_it_changes_nothing(script):
    wrapper = ["bash", "-c", '"$@"; echo after', "bash"]
    job = script(REACTIONS["except"], prefix=[*watchdog(*GRACE), *wrapper])
    os.killpg(job.pid, signal.SIGINT)
    assert (job.exit_code(), job.output.split()[-2:]) == (0, ["saved", "after"])


@pytest.mark.extended
def test_ranks_under_torchrun_finish_their_checkpoints(new_job):
    job = new_job().write(REACTIONS["except"], READY + TORCH + JOINED)
    job.start([*watchdog(*GRACE), *torchrun(2)]).wait_ready(2)
    os.killpg(job.pid, signal.SIGINT)
    job.exit_code()
    assert (job.output.count("saved"), job.incidents) == (2, [])


def test_a_second_ctrl_c_ends_a_job_that_saves(script):
    job = script(REACTIONS["except"].replace("(5)", "(1000)"), prefix=watchdog())
    os.killpg(job.pid, signal.SIGINT)
    time.sleep(2)
    os.killpg(job.pid, signal.SIGINT)
    assert (job.exit_code(30), job.processes()) == (-signal.SIGINT, [])


@pytest.mark.extended
@pytest.mark.parametrize("minor", range(9, 16))
def test_tells_a_save_from_a_job_that_cannot_react_on_each_python(script, minor):
    if (python := interpreter(minor)) is None:
        pytest.skip(f"needs Python 3.{minor}")
    programs = IN_NATIVE_CODE, DOES_NOTHING, REACTIONS["ignores further ones"], REACTIONS["handler"]
    jobs = [script(program, python=python, prefix=watchdog(*GRACE)) for program in programs]
    for job in jobs:
        os.killpg(job.pid, signal.SIGINT)
    assert [job.exit_code(60) for job in jobs] == [-signal.SIGINT, -signal.SIGINT, 0, 0]
    assert "the job does not react to Ctrl+C" in jobs[0].output


@pytest.mark.extended
@needs("setsid")
def test_a_debugging_session_outlives_ctrl_c(on_terminal):
    job, keyboard = on_terminal("ready(); breakpoint()\nprint('went', 'on')")
    job.wait_for("(Pdb)")
    for _ in range(2):
        os.write(keyboard, b"\x03")
        time.sleep(4)
    os.write(keyboard, b"continue\n")
    assert (job.exit_code(), "went on" in job.output) == (0, True), job.output


STUBBORN = """
    import signal, subprocess
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    subprocess.run(["setsid", "-f", "sleep", "1000"])
    print("tty", os.isatty(0), os.tcgetpgrp(0) == os.getpgrp(), input(), file=open("log", "a"))
    ready()
    time.sleep(1000)
"""


@pytest.mark.quick_variants("1000")
@needs("setsid")
@pytest.mark.parametrize(("grace", "presses"), [(2, 1), (1000, 2)])
def test_ends_a_job_that_ignores_it_and_its_orphans(on_terminal, grace, presses):
    job, keyboard = on_terminal(STUBBORN, grace)
    os.write(keyboard, b"typed\n")
    job.wait_ready(1)
    for _ in range(presses):
        os.write(keyboard, b"\x03")
        job.wait_for(f"killed in {grace} s, or on a second Ctrl+C")
    assert job.exit_code(30) == -signal.SIGINT
    assert job.processes() == []
    assert "tty True True typed" in job.output
