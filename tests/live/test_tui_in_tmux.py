"""The TUI for real: in tmux at 80x24, on live jobs."""

import re
import shlex
import signal
import subprocess
import uuid

import psutil
import pytest
import viewed
from harness import HANGSCOPE, needs, wait_until

pytestmark = needs("tmux")


class Terminal:
    def __init__(self, folder):
        self._tmux = ["tmux", "-u", "-f", "/dev/null", "-L", f"hangscope-{uuid.uuid4().hex}"]
        self.tmux("new-session", "-d", "-x", "80", "-y", "24", "-c", folder, "sh")

    def tmux(self, *words):
        command = [*self._tmux, *map(str, words)]
        return subprocess.run(command, capture_output=True, encoding="utf-8", timeout=60).stdout

    def start(self, *arguments, before=""):
        command = shlex.join([*HANGSCOPE, *map(str, arguments)])
        self.press(f"{before}PYTHONUTF8=1 {command}; echo exit=$?", "Enter")

    def press(self, *keys):
        self.tmux("send-keys", *keys)

    def shows(self, text):
        try:
            wait_until(lambda: text in self.tmux("capture-pane", "-p"), text)
        except AssertionError as error:
            raise AssertionError(f"{error}:\n{self.tmux('capture-pane', '-p')}") from None
        return self.tmux("capture-pane", "-p")

    @property
    def processes(self):
        shell = psutil.Process(int(self.tmux("display", "-p", "#{pane_pid}")))
        return shell.children(recursive=True)

    @property
    def is_restored(self):
        modes = "#{alternate_on}#{mouse_any_flag}#{cursor_flag}"
        return self.tmux("display", "-p", modes).strip() == "001"


@pytest.fixture
def terminal(tmp_path):
    made = Terminal(tmp_path)
    yield made
    made.tmux("kill-server")


def test_attach_browses_a_live_job_and_marks_what_moved(script, terminal, tmp_path):
    job = script(
        """
        import threading
        lock = threading.Lock()
        def hold():
            with lock:
                ready()
                sys.stdin.readline()
                threading.Event().wait()
        threading.Thread(target=hold, name="holder").start()
        while not lock.locked():
            time.sleep(0.01)
        with lock:
            pass
        """,
        stdin=subprocess.PIPE,
    )
    terminal.start("attach", job.pid, "--tui", "--duration", "1.5")
    assert "thread holder" in terminal.shows("r recapture")
    job.started[0].stdin.write(b"\n")
    job.started[0].stdin.flush()
    terminal.press("r")
    terminal.shows("only thread holder")
    terminal.press("4", "/", "Event", "Enter")
    terminal.shows("was at train.py:8")
    terminal.shows("n next")
    terminal.press("q")
    terminal.shows("exit=1")
    assert terminal.is_restored
    assert len(list(tmp_path.glob("hangscope-*"))) == 2
    assert psutil.Process(job.pid).status() == psutil.STATUS_SLEEPING


def test_view_reads_a_log_from_a_pipe_and_keys_from_the_terminal(terminal, tmp_path):
    (tmp_path / "job.log").write_text(viewed.LOG)
    terminal.start("view", "-", before="cat job.log | NO_COLOR=1 ")
    assert "for rank 2" in terminal.shows("q quit")
    assert not re.search(r"\x1b\[(?:\d+;)*3[0-8][;m]", terminal.tmux("capture-pane", "-pe"))
    terminal.press("/", "timed out", "Enter")
    terminal.shows("n next")
    terminal.press("Enter")
    terminal.shows("Watchdog caught")
    terminal.press("Escape")
    terminal.shows("Who waits for whom")
    terminal.press("C-c")
    terminal.shows("exit=1")
    assert terminal.is_restored


@pytest.mark.extended
@pytest.mark.parametrize("how", ["terminated", "hung up"])
def test_the_demo_job_ends_with_the_tui_even_in_mid_capture(how, terminal):
    terminal.start("demo", "lock-deadlock", "--tui")
    assert "lock-deadlock" in terminal.shows("r recapture")
    terminal.press("r")
    terminal.shows("sample")
    processes = terminal.processes
    if how == "terminated":
        processes[0].send_signal(signal.SIGTERM)
        terminal.shows("exit=143")
        assert terminal.is_restored
    else:
        terminal.tmux("kill-server")

    def has_ended(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(lambda: all(map(has_ended, processes)), "hangscope and its job to end")
