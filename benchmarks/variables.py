"""Time the reading of stalled ranks' variables, beside `py-spy dump --locals` on the same ranks."""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from catalogue import trial
from catalogue.diverged import CASES

from hangscope.collectors.live.discovery import find_job
from hangscope.collectors.live.pyspy import find_py_spy
from hangscope.collectors.live.session import LiveCapture
from hangscope.system.helpers import Helpers

NAMES = ("an early return", "Trainer: a budget", "Lightning: one rank")
ROUNDS = 3


def timed(pid: int, helpers: Helpers) -> tuple[float, float]:
    live = LiveCapture(find_job([pid]), helpers, pid)
    live.sample()
    began = time.monotonic()
    live.read_variables(live.snapshot().ranks)
    own = time.monotonic() - began
    ranks = [process for process in live.snapshot().processes if process.role == "rank"]
    assert all(process.variables for process in ranks)
    began = time.monotonic()
    for process in ranks:
        dump = [str(find_py_spy()), "dump", "--nonblocking", "-ll", "--pid", str(process.pid)]
        subprocess.run(dump, capture_output=True, check=True)
    return own, time.monotonic() - began


for case in (case for case in CASES if case.name.startswith(NAMES)):
    with (
        tempfile.TemporaryDirectory() as folder,
        trial.started(case, Path(folder), "attach") as job,
        Helpers() as helpers,
    ):
        time.sleep(2)
        rounds = [timed(job.pid, helpers) for _ in range(ROUNDS)]
    own, peer = map(statistics.median, zip(*rounds, strict=True))
    print(f"{case.name}: {own:.2f} s, py-spy {peer:.2f} s, ratio {own / peer:.1f}")
