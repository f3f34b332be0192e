import json

import pytest
from built import at, call, capture, one_odd_rank, rank

from hangscope.report.json_report import to_json
from hangscope.report.text_report import render
from hangscope.verdict import diagnose

SOURCE = "def main():\n    if rank == 77:\n        dist.barrier()\n    dist.all_reduce(x)\n"


def report(processes, source=SOURCE, **options):
    return [line.plain for line in render(diagnose(capture(processes, source)), **options)]


def test_reads_like_a_compiler_error():
    assert report(one_odd_rank(512, odd=77)) == [
        "hang[collective-mismatch]: rank 77 is in barrier, ranks 0-76,78-511 in",
        "      all_reduce (confirmed)",
        "",
        "  ranks 0-76,78-511  all_reduce #9 (default group)  train.py:4  dist.all_reduce…",
        "   └─ rank 77        barrier #9 (default group)     train.py:3  dist.barrier()",
        "",
        "  --> /srv/train.py:3 in main",
        "   |",
        " 3 | dist.barrier()",
        "   | ^^^^^^^^^^^^^^ unchanged in 4 samples over 1.5 s",
        "",
        "note: rank 77 is pid 105 on n9",
        "help: all ranks must take the `if` at train.py:2 alike, or barrier must move out",
        "      of it",
        "time: no progress for at least 1.5 s",
        "more: hangscope explain collective-mismatch",
    ]


@pytest.mark.parametrize("shape", ["ring", "scattered"])
def test_fits_one_screen_at_sixteen_thousand_ranks(shape):
    size = 16_000
    calls = {
        "ring": lambda r: call("recv", src=(r + 1) % size),
        "scattered": lambda r: call("barrier" if r % 7 == 0 else "all_reduce"),
    }[shape]
    lines = report([rank(r, size, at(1 + r % 4), calls(r)) for r in range(size)])
    assert lines[0].startswith("hang[collective-")
    assert len(lines) <= 24
    assert max(map(len, lines)) <= 80


def test_a_long_finding_gives_up_notes_and_never_its_fix():
    diagnosis = diagnose(capture(one_odd_rank(512, odd=77), SOURCE))
    diagnosis.root_cause.evidence = [f"fact {number} " + "word " * 20 for number in range(9)]
    lines = [line.plain for line in render(diagnosis, bundle="saved")]
    assert len(lines) <= 23
    assert lines[-6:-4] == [
        "note: 4 more, which --stacks and --json show",
        "help: all ranks must take the `if` at train.py:2 alike, or barrier must move out",
    ]
    assert any("fact 8" in line.plain for line in render(diagnosis, stacks=True))


def test_stacks_show_the_shared_frames_once():
    processes = [rank(r, 3, at(1, "<module>"), at(4 - (r == 1)), call("barrier")) for r in range(3)]
    lines = report(processes, stacks=True)
    assert lines[lines.index("  all") :][:8] == [
        "  all",
        "  │  train.py:1 in <module>  def main():",
        "  ├─ rank 1  barrier",
        "  │    train.py:3 in main  dist.barrier()",
        "  │    torch/distributed/distributed_c10d.py:1 in barrier",
        "  └─ ranks 0,2  barrier",
        "       train.py:4 in main  dist.all_reduce(x)",
        "       torch/distributed/distributed_c10d.py:1 in barrier",
    ]


def test_text_from_the_job_stays_text():
    source = SOURCE.replace("dist.barrier()", "f[red]\x1b[2J\u202e\x9b")
    assert " 3 | f[red]\\x1b[2J\\u202e\\x9b" in report(one_odd_rank(3, odd=1), source)


def test_json_has_the_promised_shape():
    document = json.loads(to_json(diagnose(capture(one_odd_rank(3, odd=1), SOURCE))))
    (finding,) = document["findings"]
    assert (document["schema"], document["status"], document["gaps"]) == (1, "hang", [])
    assert set(finding) >= {"code", "confidence", "summary", "evidence", "help"}
    assert finding["waiting_ranks"] == [0, 2]
    assert finding["culprits"] == [
        {"rank": 1, "host": "n0", "pid": 101, "thread": "MainThread"}
        | {"file": "/srv/train.py", "line": 3, "function": "main"}
    ]
