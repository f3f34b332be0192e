import os
import subprocess
import sys
from pathlib import Path

import pytest

import hangscope
from hangscope.collectors.files.paths import read_paths

PATTERN = Path("/proc/sys/kernel/core_pattern")
pytestmark = pytest.mark.skipif(
    not PATTERN.exists() or PATTERN.read_text()[0] in "|/", reason="cores are written elsewhere"
)
PROGRAM = """\
import ctypes, os, resource, sys
resource.setrlimit(resource.RLIMIT_CORE, [resource.getrlimit(resource.RLIMIT_CORE)[1]] * 2)
def load():
    os.abort() if sys.argv[1] == "abort" else ctypes.string_at(0)
load()
"""


@pytest.fixture
def core(tmp_path):
    def make(how, program=PROGRAM):
        (tmp_path / "train.py").write_text(program)
        variables = {**os.environ, "RANK": "2", "WORLD_SIZE": "4", "API_TOKEN": "sesame-open"}
        subprocess.run([sys.executable, "train.py", how], cwd=tmp_path, env=variables, timeout=60)
        found = [path for path in tmp_path.iterdir() if path.name != "train.py"]
        return found[0] if found else pytest.skip("core files are turned off")

    return make


def test_a_segfault_gives_its_rank_and_line(core):
    analysis = hangscope.analyze(core("segfault"))
    (culprit,) = analysis.findings[0]["culprits"]
    assert (analysis.status, culprit["rank"], culprit["line"]) == ("failed", 2, 4)
    assert "sesame" not in analysis.to_json()


def test_an_abort_shows_where_a_rank_stood_and_blames_no_one(core):
    analysis = hangscope.analyze(core("abort"))
    assert (analysis.status, list(analysis.threads().line)) == ("inconclusive", [4])


def test_a_core_that_is_cut_short_is_a_named_gap(core):
    os.truncate(path := core("segfault"), 3000)
    assert any(f"{path.name} could not be read" in gap for gap in hangscope.analyze(path).gaps)


DEADLOCK = """\
import os, resource, threading, time
resource.setrlimit(resource.RLIMIT_CORE, [resource.getrlimit(resource.RLIMIT_CORE)[1]] * 2)
first, second = threading.Lock(), threading.RLock()
def backwards():
    with second:
        time.sleep(0.2)
        with first:
            pass
threading.Timer(2, os.abort).start()
with first:
    threading.Thread(target=backwards, name="saver").start(); time.sleep(0.1)
    with second:
        pass
"""
GROUPS = """\
import os, resource, torch, torch.distributed as dist
resource.setrlimit(resource.RLIMIT_CORE, [resource.getrlimit(resource.RLIMIT_CORE)[1]] * 2)
dist.init_process_group("gloo", "file://" + os.path.abspath("../store"), rank=0, world_size=1)
for _ in range(3):
    dist.all_reduce(torch.ones(1))
os.abort()
"""


def test_a_core_gives_lock_owners(core):
    (finding,) = hangscope.analyze(core("", DEADLOCK)).findings
    assert (finding["code"], finding["confidence"]) == ("lock-deadlock", "confirmed")
    assert {c["thread"]: c["line"] for c in finding["culprits"]} == {"MainThread": 12, "saver": 7}


def test_a_core_gives_process_groups(core):
    (process,) = read_paths([core("", GROUPS)]).processes
    (group,) = process.groups
    assert (process.rank, group.backend, str(group.ranks), group.count) == (0, "gloo", "0", 3)
