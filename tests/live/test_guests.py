"""What a capture keeps of a server that is no part of the job."""

import os
import tempfile
from pathlib import Path

import pytest
from harness import PYTHON, READY, Job, free_port, needs, needs_root, watchdog

SERVER = """
    import http.server, subprocess, threading
    subprocess.Popen([sys.executable, "notebook.py"], stdin=subprocess.PIPE)
    def private_upkeep(note="the merger"):
        threading.Event().wait()
    threading.Thread(target=private_upkeep).start()
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            time.sleep(10_000)  # culprit
    server = http.server.ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Handler)
    ready()
    server.serve_forever()
"""
NOTEBOOK = "def private_analysis(note='the merger'):\n    {}\nprivate_analysis()"
CLIENT = "import urllib.request as r; ready(); r.urlopen(f'http://127.0.0.1:{sys.argv[1]}')"
SYSTEM_PYTHON = "/usr/bin/python3"


@pytest.fixture
def serve():
    """In a folder that another user can enter."""
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        server = Job(Path(folder))

        def start(*python, notebook="input()"):
            (server.write(SERVER, READY).folder / "notebook.py").write_text(
                NOTEBOOK.format(notebook)
            )
            return server.start([*python, "train.py", port := free_port()]).wait_ready(1), port

        yield start
        server.end()


def saved(job):
    return "".join(path.read_text() for path in job.out.rglob("*.json"))


@pytest.mark.quick_variants("input")
@pytest.mark.parametrize("notebook", ["input()", "while True: pass"])
def test_only_the_wait_chain_is_kept(serve, script, notebook):
    server, port = serve(PYTHON, notebook=notebook)
    job = script(CLIENT, port)
    assert job.diagnose("--locals").blames == ("no-answer", {None: server.line()})
    assert [word for word in ("private_", "merger", "notebook") if word in saved(job)] == []


@pytest.mark.extended
def test_the_watchdog_keeps_no_more(serve, script):
    job = script(CLIENT, serve(PYTHON)[1], prefix=watchdog("--timeout", 2)).wait_for("hang[")
    assert ("do_GET" in saved(job), "private_" in saved(job)) == (True, False)


@needs_root
@needs("setpriv", SYSTEM_PYTHON)
def test_of_another_users_server_only_the_pid_and_program_are_kept(serve, script):
    server, port = serve("setpriv", "--reuid=3001", "--regid=3001", "--clear-groups", SYSTEM_PYTHON)
    job = script(CLIENT, port)
    assert job.diagnose("--locals").cause["code"] == "network-wait"
    (process,) = job.saved_processes()
    assert process["threads"][0]["peer"].items() >= {"pid": server.pid, "name": "python3"}.items()
    assert "do_GET" not in saved(job)
