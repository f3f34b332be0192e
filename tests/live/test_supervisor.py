"""What `hangscope run` adds to a job, and that nothing can hold it up."""

import os
import signal
import subprocess
import sys
import time

import pytest
from harness import JOBS, PYTHON, hangscope, needs, needs_root, wait_until, watchdog


def run(*command, **options):
    return hangscope("run", "--", *command, **options)


def test_a_job_that_needs_no_report_leaves_no_file(tmp_path):
    assert (run("true", cwd=tmp_path).returncode, list(tmp_path.iterdir())) == (0, [])


def test_a_script_that_cannot_start_is_told_its_interpreter():
    assert "`hangscope run -- python 'my train.py'`" in run("my train.py").stderr


def test_the_job_sees_its_own_sitecustomize_and_nothing_of_ours(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("MINE = 1")
    probe = "import os, sys, sitecustomize as s\n"
    probe += "print(s.MINE, sys.path, len(os.listdir('/proc/self/task')))"
    variables = {"PYTHONPATH": str(tmp_path)}
    plain = subprocess.check_output(
        [PYTHON, "-c", probe], env={**os.environ, **variables}, text=True
    )
    assert run(PYTHON, "-c", probe, env=variables).stdout == plain
    loaded = run(PYTHON, "-c", "import sys; print(*sys.modules)").stdout.split()
    assert "_hangscope_agent" in loaded
    assert not {"hangscope", "torch", "msgspec", "psutil"} & set(loaded)


@needs("strace")
def test_each_process_admits_the_supervisor_alone(tmp_path):
    program = (
        "import os; print(os.environ['HANGSCOPE_CHANNEL'], flush=True); os.fork() and os.wait()"
    )
    traced = ["strace", "-f", "-e", "trace=prctl", "-o", tmp_path / "calls", PYTHON, "-c", program]
    supervisor = run(*traced).stdout.partition(":")[0]
    assert (tmp_path / "calls").read_text().count(f"PR_SET_PTRACER, {supervisor}") == 2


def test_only_the_owner_can_open_the_channel():
    probe = (
        'socket=${HANGSCOPE_CHANNEL#*:}; stat -c "%F %a" "$socket" "${socket%/*}"; echo "$socket"'
    )
    *modes, path = run("sh", "-c", probe).stdout.splitlines()
    assert modes == ["socket 600", "directory 700"]
    assert not os.path.exists(os.path.dirname(path))


COUNTS_SIGNALS = """
    import signal
    signal.signal(signal.SIGUSR1, lambda *_: os.write(1, b"!"))
    ready()
    while True:
        time.sleep(0.01)
"""


def test_a_signal_arrives_once_however_it_was_addressed(script):
    job = script(COUNTS_SIGNALS, prefix=watchdog())
    for count, send in enumerate([os.kill, os.killpg, os.kill], 1):
        send(job.pid, signal.SIGUSR1)
        wait_until(lambda n=count: job.output.count("!") >= n, "the signal")
        time.sleep(0.5)
    assert job.output.count("!") == 3


def test_a_job_that_handles_ctrl_c_keeps_its_exit_code(script):
    program = (
        "try:\n    ready(); time.sleep(1000)\nexcept KeyboardInterrupt:\n    time.sleep(1); exit(5)"
    )
    job = script(program, prefix=watchdog())
    os.killpg(job.pid, signal.SIGINT)
    assert job.exit_code() == 5


def test_the_job_outlives_a_killed_supervisor(ranks):
    program = """
        ready()
        for _ in range(30):
            dist.barrier()
            time.sleep(0.1)
        print(os.popen(f"{sys.executable} -c 'print(6 * 7)'").read(), flush=True)
    """
    job = ranks(program, 2, prefix=watchdog())
    job.started[0].kill()
    wait_until(lambda: job.processes() == [], "the job's end")
    assert [word for word in job.output.split() if word in ("42", "Traceback")] == ["42", "42"]


@needs_root
@needs("unshare")
def test_the_job_goes_on_when_every_disk_is_full(script):
    fill = 'for d in /dev/shm out; do mkdir -p $d; mount -t tmpfs -o ro none $d; done; exec "$@"'
    prefix = [
        "unshare",
        "--mount",
        "sh",
        "-c",
        fill,
        "sh",
        "env",
        "TMPDIR=.",
        *watchdog("--timeout", 1),
    ]
    job = script("import threading; ready(); threading.Event().wait(7)", prefix=prefix)
    assert job.exit_code() == 0
    assert "could not be saved in out" in " ".join(job.output.split())


def test_importing_hangscope_loads_no_library_and_a_heartbeat_needs_no_watchdog():
    program = (
        "import sys, hangscope\nwith hangscope.allow(1): hangscope.heartbeat()\nprint(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {"msgspec", "rich", "click", "psutil", "subprocess"} & set(loaded)


DEADLOCK = "import threading; ready(); lock = threading.Lock(); lock.acquire(); lock.acquire()"
PAUSE = "import concurrent.futures as f; ready(); f.wait([f.Future()], timeout=6)"


@pytest.mark.quick_variants("ends-closed pipe")
@pytest.mark.parametrize("stream", ["full disk", "closed pipe"])
@pytest.mark.parametrize(("program", "code"), [(PAUSE, 0), (DEADLOCK, 124)], ids=["ends", "hangs"])
def test_a_report_that_cannot_be_written_changes_no_exit_code(script, stream, program, code):
    reader, writer = os.pipe()
    os.close(reader)
    with open("/dev/full" if stream == "full disk" else writer, "wb") as stderr:
        job = script(program, prefix=watchdog("--timeout", 2, "--on-stall", "kill"), stderr=stderr)
    assert (job.exit_code(), len(job.incidents)) == (code, 1)


@pytest.mark.extended
def test_a_full_pipe_holds_up_no_page_and_no_kill(new_job):
    reader, writer = os.pipe()
    options = "--timeout", 2, "--kill-after", 5, "--notify", "touch paged"
    command = [*watchdog(*options), PYTHON, "-c", "while True: print('a line', flush=True)"]
    with open(reader), open(writer, "w") as log:
        job = new_job().start(command, stdout=log, stderr=log)
        assert job.exit_code() == 124
    assert ((job.folder / "paged").exists(), bool(job.incidents)) == (True, True)


@pytest.mark.extended
@needs_root
@needs("unshare")
@pytest.mark.skipif(not os.path.exists("/dev/fuse"), reason="needs FUSE")
def test_a_folder_that_hangs_holds_up_no_page_and_no_kill(script, tmp_path):
    mount = ["unshare", "--mount", sys.executable, JOBS / "slow_mount.py", "out"]
    options = "--timeout", 2, "--on-stall", "kill", "--notify", 'ls "$HANGSCOPE_BUNDLE" > paged'
    job = script(DEADLOCK, prefix=[*mount, *watchdog(*options)], env={"TMPDIR": str(tmp_path)})
    assert job.exit_code() == 124
    assert "manifest.json" in (job.folder / "paged").read_text()
    job.wait_for("could not be saved in out (its file system does not answer)")


# It keeps the command's streams, and has a stack that changes.
UPLOAD = """
import os, time
for part in range(1000):
    print(part, flush=True); time.sleep(0.2)
    if os.path.exists("finish"):
        break
open("uploaded", "w")
"""


@pytest.mark.extended
@pytest.mark.parametrize("start", ["", "setsid"])
def test_what_a_page_leaves_in_the_background_is_no_part_of_the_job(new_job, start):
    job = new_job().write("time.sleep(1000)")
    (job.folder / "upload.py").write_text(UPLOAD)
    options = "--timeout", 2, "--kill-after", 8, "--notify", f"{start} {PYTHON} upload.py &"
    job.start([*watchdog(*options), PYTHON, "train.py"])
    assert (job.exit_code(), "recovered" in job.output) == (124, False)
    assert not any("upload.py" in process["command"] for process in job.saved_processes())
    (job.folder / "finish").touch()
    wait_until((job.folder / "uploaded").exists, "the upload")


REUSES_DESCRIPTORS = """
    import socket, hangscope
    hangscope.heartbeat()
    os.closerange(3, 1024)
    pairs = [socket.socketpair() for _ in range(400)]
    {}
    for first, second in pairs:
        first.send(b"1"), second.send(b"2")
        assert (first.recv(999), second.recv(999)) == (b"2", b"1")
    if (child := os.fork()) == 0:
        os._exit(not all(first.send(b"1") and second.send(b"2") for first, second in pairs))
    sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
"""


@pytest.mark.parametrize(
    "meanwhile", ["pass", "for step in range(25): time.sleep(0.2); hangscope.heartbeat(step)"]
)
def test_the_agent_leaves_alone_a_descriptor_that_has_become_the_jobs(new_job, meanwhile):
    job = new_job().write(REUSES_DESCRIPTORS.format(meanwhile))
    job.start([*watchdog("--timeout", 3), PYTHON, "train.py"])
    assert (job.exit_code(), job.output) == (0, "")
