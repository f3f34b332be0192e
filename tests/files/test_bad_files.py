"""Damaged, hostile and random input: a gap or a clear error, and nothing else."""

import gzip
import io
import json
import os
import pickle
import tarfile
import tempfile
import zipfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from left_behind import blames, timeouts
from test_dumps import grid_without_rank_6
from test_logs import CASES

import hangscope
from hangscope.collectors.files import dumps, unpacker
from hangscope.collectors.files.dump_file import read_dump
from hangscope.collectors.files.logs import excerpts
from hangscope.collectors.files.merge import merge
from hangscope.collectors.files.paths import read_paths
from hangscope.report.text_report import render
from hangscope.verdict import diagnose
from hangscope.verdict.examination import examine

LOG = timeouts([0, 1, 3]).encode()
NAMED = ("hang", ("rank-absent", [2]))
STACKS = """\
Process 41: python train.py --local_rank=1
Thread 41 (idle): "MainThread"
    barrier (torch/distributed/distributed_c10d.py:4164)
        Arguments:
            src: 3
    <module> (train.py:9)
Traceback for thread 52 (python) [] (most recent call last):
    (Python) File "/srv/train.py", line 7, in <module>
        time.sleep(1)
    (C) File "???", line 0, in clock_nanosleep (libc.so.6)
Fatal Python error: Segmentation fault
Current thread 0x00007f (most recent call first):
  File "/srv/train.py", line 7 in <module>
"""
SPY_JSON = json.dumps(
    [{"pid": 4, "thread_id": 9, "frames": [{"name": "<module>", "filename": "a.py", "line": 3}]}]
)
LINES = sorted({line for text, _ in CASES.values() for line in text.splitlines()})
NUMBERS = st.sampled_from(["0", "1", "7", "99999", "262142", "4194303", "9" * 30, "-1", "²"])


def report_of(data):
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "trace_0")).write_bytes(data)
        try:
            diagnosis = diagnose(read_paths([path]))
        except hangscope.HangscopeError as error:
            return error.remedy
    assert diagnosis.status != "healthy"
    return list(render(diagnosis))


@st.composite
def damaged(draw, original):
    data = bytearray(original)
    for _ in range(draw(st.integers(1, 4))):
        start = draw(st.integers(0, len(data)))
        data[start : start + draw(st.integers(0, 30))] = draw(st.binary(max_size=4))
    return bytes(data)


@given(st.lists(st.sampled_from(LINES + STACKS.splitlines()), max_size=25), NUMBERS, NUMBERS)
def test_any_mix_of_log_lines(lines, old, new):
    assert report_of("\n".join(lines).replace(old, new, 3).encode())


@pytest.mark.parametrize(
    "original",
    [STACKS.encode(), SPY_JSON.encode(), gzip.compress(LOG, mtime=0)],
    ids=["stacks", "JSON", "gzip"],
)
@given(data=st.data())
def test_any_damage_to_text(original, data):
    assert report_of(data.draw(damaged(original)))


@pytest.mark.parametrize("is_pickled", [True, False])
@given(data=st.data())
def test_any_value_in_a_dump(is_pickled, data):
    job = grid_without_rank_6()
    document = job.document(4, keep=3)
    values = st.none() | st.integers(-2, 2**40) | st.text(max_size=4) | st.lists(st.integers(0, 9))
    holders = [document, document["pg_config"]["2"], *document["entries"]]
    holder = holders[data.draw(st.integers(0, 4))]
    holder[data.draw(st.sampled_from(sorted(holder)))] = data.draw(values)
    read = []
    with tempfile.NamedTemporaryFile() as file:
        for rank, own in ((4, document), (6, job.document(6, keep=3))):
            content = pickle.dumps(own, 2) if is_pickled else json.dumps(own).encode()
            Path(file.name).write_bytes(content)
            try:
                dump = read_dump(unpacker.Source("", file.name, len(content)), is_pickled, 8)
            except ValueError:  # which becomes a gap
                continue
            read.append((f"trace_{rank}", dump))
    assert list(render(diagnose(merge([dumps.to_capture(read)]))))


def test_an_archive_writes_nothing_outside_its_folder(tmp_path):
    (inner := tmp_path / "a" / "b").mkdir(parents=True)
    with tarfile.open(inner / "logs.tar", "w") as archive:
        link = tarfile.TarInfo("link")
        link.type, link.linkname = tarfile.SYMTYPE, str(tmp_path)
        archive.addfile(link)
        for name in ("../../up.log", f"{tmp_path}/absolute.log", "link/through.log"):
            (entry := tarfile.TarInfo(name)).size = len(LOG)
            archive.addfile(entry, io.BytesIO(LOG))
    assert blames(inner / "logs.tar") == NAMED
    assert [path.name for path in tmp_path.rglob("*") if path.is_file()] == ["logs.tar"]


def test_what_can_be_had_of_an_archive_that_is_cut_short_is_read(tmp_path):
    whole = gzip.compress(LOG + os.urandom(50_000).hex("\n", 30).encode())
    (path := tmp_path / "job.log.gz").write_bytes(whole[:-20_000])
    assert blames(path) == NAMED
    assert any("job.log.gz is cut short" in gap for gap in hangscope.analyze(path).gaps)


def test_an_archive_that_unpacks_too_large_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(unpacker, "_ALLOWANCE", 1 << 20)
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.log", b"a" * (8 << 20))
    with pytest.raises(hangscope.HangscopeError, match="unpacks to over"):
        hangscope.analyze(tmp_path / "a.zip")


def test_archives_in_archives_are_opened_to_a_depth(tmp_path):
    data = LOG
    for _ in range(unpacker.DEEPEST_ARCHIVE):
        data = gzip.compress(data)
    (path := tmp_path / "nested").write_bytes(data)
    assert blames(path) == NAMED
    path.write_bytes(gzip.compress(data))
    with pytest.raises(hangscope.HangscopeError, match="archives deep"):
        hangscope.analyze(path)


def test_other_files_in_a_folder_are_passed_over(tmp_path):
    (tmp_path / "job.log").write_bytes(LOG)
    (tmp_path / "notes.md").write_text(timeouts([2]))
    (tmp_path / "weights.bin").write_bytes(bytes(range(256)) * 40)
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "loop").symlink_to(tmp_path)
    assert blames(tmp_path) == NAMED


@pytest.mark.parametrize(
    ("number", "said"),
    [(250_000, "any of ranks 1-249999"), (5_000_000, "log:3 names rank 5000000, which no job has")],
)
def test_a_garbled_rank_costs_no_node_for_each_rank_below_it(tmp_path, number, said):
    (tmp_path / "log").write_text(timeouts([0, number]))
    diagnosis, _, graph = examine(read_paths([tmp_path / "log"]))
    assert (diagnosis.status, diagnosis.root_cause.culprits, len(graph.nodes) < 9) == (
        "hang",
        [],
        True,
    )
    assert said in " ".join([*diagnosis.root_cause.evidence, *diagnosis.gaps])


def test_a_log_is_read_alike_without_hyperscan(monkeypatch):
    data, reach = LOG + STACKS.encode() + b"step\n" * 99 + LOG, {"timeout": 0, "Thread": 3}
    expected = list(excerpts.Sieve(reach, ()).excerpts(data))
    monkeypatch.setattr(excerpts, "find_spec", lambda _: None)
    assert len(expected) > 1
    assert list(excerpts.Sieve(reach, ()).excerpts(data)) == expected
