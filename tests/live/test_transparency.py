"""A job does the same under `hangscope run` as alone."""

import os
import pty
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from harness import PYTHON, wait_until

WATCHED = [str(Path(sys.executable).with_name("hangscope")), "run", "--"]
STOPPING = {signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU}
# SIGURG asks for a capture.
CATCHABLE = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP, signal.SIGURG}
FATAL = CATCHABLE - STOPPING - {signal.SIGCHLD, signal.SIGCONT, signal.SIGWINCH}
both_ways = pytest.mark.parametrize("prefix", [[], WATCHED], ids=["alone", "watched"])


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def outcome(*command, **options):
    result = subprocess.run(command, capture_output=True, timeout=60, **options)
    return result.returncode, result.stdout, result.stderr


def for_each(function, values):
    with ThreadPoolExecutor(4) as pool:
        return dict(zip(values, pool.map(function, values), strict=True))


@pytest.mark.parametrize(
    "codes",
    [(0, 1, 2, 120, 124, 127, 130, 255), pytest.param(range(256), marks=pytest.mark.long)],
    ids=["some", "all"],
)
def test_exit_codes(codes):
    seen = for_each(lambda code: outcome(*WATCHED, "sh", "-c", f"exit {code}"), codes)
    assert seen == {code: (code, b"", b"") for code in codes}


@pytest.mark.parametrize(
    "numbers",
    [
        (signal.SIGABRT, signal.SIGSEGV, signal.SIGPIPE, signal.SIGINT, signal.SIGRTMAX),
        pytest.param(FATAL, marks=pytest.mark.long),
    ],
    ids=["some", "all"],
)
def test_a_signal_that_ends_the_job_ends_run_in_the_same_way(numbers):
    def end_by(number):
        command = [*WATCHED, "sh", "-c", "ulimit -c 0; echo $$; exec sleep 1000"]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as run:
            job = int(run.stdout.readline())
            run.send_signal(number)
            return run.wait(60), psutil.pid_exists(job)

    assert for_each(end_by, numbers) == {number: (-number, False) for number in numbers}


@pytest.mark.quick_variants("killpg")
@both_ways
@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_every_signal_that_the_job_handles_arrives_once(script, prefix, send):
    program = f"""
        import signal
        for number in {sorted(map(int, CATCHABLE))}:
            signal.signal(number, lambda number, _: os.write(1, b"got %d\\n" % number))
        ready()
        while not os.path.exists("end"):
            time.sleep(0.01)
    """
    job = script(program, prefix=prefix, stderr=subprocess.DEVNULL)
    for number in CATCHABLE:
        send(job.pid, number)
        wait_until(lambda n=number: f"got {n:d}\n" in job.output, f"signal {number}")
    time.sleep(2)  # in which a second one would come
    (job.folder / "end").touch()
    assert job.exit_code() == 0
    assert job.output.splitlines()[1:] == [f"got {number:d}" for number in CATCHABLE]


@both_ways
@pytest.mark.parametrize("number", STOPPING)
def test_a_shell_sees_the_job_stop_and_go_on(prefix, number):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    command = [*prefix, "sh", "-c", "echo; exec cat"]
    with subprocess.Popen(command, preexec_fn=os.setpgrp, **pipes) as job:
        job.stdout.readline()
        os.killpg(job.pid, number)
        stop = wait_until(lambda: os.waitid(os.P_PID, job.pid, os.WSTOPPED | os.WNOHANG), "a stop")
        os.killpg(job.pid, signal.SIGCONT)
        assert (stop.si_status, job.communicate(b"on", 60)[0], job.returncode) == (number, b"on", 0)


@pytest.mark.parametrize(
    "ignored", [(), (signal.SIGPIPE, signal.SIGXFSZ, signal.SIGHUP, signal.SIGINT)]
)
def test_ignored_and_blocked_signals_are_the_callers(ignored):
    def prepare():
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR2])
        for number in ignored:
            signal.signal(number, signal.SIG_IGN)

    probe = "grep", "-E", "Sig(Blk|Ign)", "/proc/self/status"
    assert outcome(*WATCHED, *probe, preexec_fn=prepare) == outcome(*probe, preexec_fn=prepare)


@pytest.mark.parametrize(
    ("command", "code"), [("missing", 127), ("./missing", 127), ("./text", 126), ("/tmp", 126)]
)
def test_a_command_that_cannot_start_exits_as_in_a_shell(command, code):
    Path("text").write_text("exit 0")
    with open("/dev/full", "wb") as full:
        assert subprocess.call([*WATCHED, command], stderr=full) == code
    assert outcome("sh", "-c", command)[0] == code


def stream_of(kind):
    if kind == "terminal":
        return pty.openpty()
    if kind == "socket":
        return [end.detach() for end in socket.socketpair()]
    if kind == "pipe":
        return os.pipe()
    path = "/dev/full" if kind == "full disk" else "file"
    return [os.open(path, os.O_RDWR | os.O_CREAT | os.O_TRUNC) for _ in range(2)]


DESCRIBES_ITS_STREAMS = """
import fcntl, os, stat
def attempt(call, *arguments):
    try:
        return call(*arguments)
    except OSError as error:
        return error.errno
kind = lambda number: (stat.S_IFMT(os.fstat(number).st_mode), fcntl.fcntl(number, fcntl.F_GETFL))
seen = [attempt(kind, number) for number in range(20)]
seen += [attempt(os.write, number, b"stream %d;" % number) for number in (1, 2)]
open("seen", "w").write(repr(seen))
"""


@pytest.mark.parametrize("kind", ["pipe", "socket", "terminal", "file", "full disk", "closed"])
def test_streams_of_every_kind(kind):
    def behaviour(prefix):
        ours, theirs = stream_of(kind)
        code = subprocess.call(
            [*prefix, PYTHON, "-c", DESCRIBES_ITS_STREAMS],
            **dict.fromkeys(["stdin", "stdout", "stderr"], theirs),
            preexec_fn=lambda: os.closerange(0, 3) if kind == "closed" else os.dup2(theirs, 17),
            close_fds=False,
        )
        os.close(theirs)
        with open(ours, "rb", buffering=0) as written:
            return code, Path("seen").read_text(), written.read(99)

    assert behaviour(WATCHED) == behaviour([])


@both_ways
def test_a_stream_ends_when_the_job_closes_it(prefix):
    reader, writer = os.pipe()
    program = f"import os; print(input(), flush=True); os.close(1); os.close({writer}); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen([*prefix, PYTHON, "-c", program], pass_fds=[writer], **pipes) as job:
        os.close(writer)
        job.stdin.write(b"passed on\n")
        both = ["timeout", "30", "cat", "-", f"/dev/fd/{reader}"]
        assert outcome(*both, stdin=job.stdout, pass_fds=[reader])[:2] == (0, b"passed on\n")
        assert job.poll() is None
        job.stdin.write(b"\n")
