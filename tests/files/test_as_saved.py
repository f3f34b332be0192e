"""However a log was saved, passed on or pasted, it gives what the clean file does."""

import bz2
import gzip
import html
import json
import lzma
import textwrap

import pytest
from harness import Verdict
from harness import hangscope as run
from left_behind import timeouts, torchrun_ends, traceback

import hangscope
from hangscope.collectors.files.logs import scan

LOGS = {
    "timeout": (timeouts([0, 1, 2]) + torchrun_ends(4, 1), (3, "node1", 1003, None)),
    "exception": (
        traceback(2, "ValueError: bad batch") + timeouts([0, 1, 3]) + torchrun_ends(4, 1),
        (2, "node1", 1002, 41),
    ),
}
BAR = "\r 41%|████      | 41/100 [00:09<00:13,  4.40it/s]"


def each_line(change):
    return lambda text: "".join(f"{change(line)}\n" for line in text.splitlines()).encode()


def folded(width):
    return each_line(lambda s: "\n".join(s[i : i + width] for i in range(0, len(s), width)))


PATTERNS = {
    "clean": str.encode,
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    **{name: (lambda text, name=name: text.encode(name)) for name in ("utf-16", "utf-16-be")},
    "BOM": lambda text: text.encode("utf-8-sig"),
    "bad bytes": lambda text: b"\xff\xc3 caf\xe9\n" + text.encode().replace(b"\n", b"\xfe\n"),
    "a hole of zeros": lambda text: bytes(5000) + text.encode(),
    "colours": each_line(lambda line: f"\x1b[1;31m{line[:30]}\x1b[0m{line[30:]}"),
    "a bar before each line": each_line(lambda line: f"{BAR}{BAR}\r{line}"),
    "ranks that write into a bar": lambda text: text.replace("[rank", f"{BAR}[rank").encode(),
    **{c.__name__: (lambda text, c=c: c.compress(text.encode())) for c in (gzip, bz2, lzma)},
    "srun -l": each_line(lambda line: f" 0: {line}"),
    "Ray": each_line(lambda line: f"\x1b[36m(Worker pid=77, ip=10.0.0.2)\x1b[0m {line}"),
    "mpirun": each_line(lambda line: f"[1,0]<stderr>:{line}"),
    "kubectl": each_line(lambda line: f"[pod/job-0/main] 2026-03-12T09:14:07.123456789Z {line}"),
    "an unknown prefix": each_line(lambda line: f"bench.run [stderr] {line}"),
    "JSON lines": each_line(lambda line: json.dumps({"log": line + "\n", "stream": "stderr"})),
    "other lines between": each_line(lambda line: f"{line}\n[rank0]: INFO: step 7"),
    **{f"folded at {width}": folded(width) for width in (60, 80, 133)},
    **{
        f"wrapped at {width}": each_line(lambda line, width=width: textwrap.fill(line, width))
        for width in (72, 100)
    },
    "quoted": each_line(lambda line: f"> {line}"),
    "HTML": each_line(lambda line: html.escape(line).replace("  ", "&nbsp; ") + "<br>"),
    "a web page": each_line(lambda line: " ".join(line.split()).replace(" ", "\xa0") + "\n"),
    "a code block": lambda text: f"It hangs:\n\n```\n{textwrap.indent(text, '    ')}```".encode(),
}
# In a large file only lines with a needle are read, and a wrapped or escaped one has none.
PASTED = ("folded", "wrapped", "HTML", "a web page", "CR", "a code block")


def culprit(path):
    analysis = hangscope.analyze(path)
    assert len(analysis.findings) == 1, analysis
    return [(c["rank"], c["host"], c["pid"], c["line"]) for c in analysis.findings[0]["culprits"]]


@pytest.mark.parametrize("log", LOGS)
@pytest.mark.parametrize("form", PATTERNS)
def test_a_log_as(tmp_path, form, log):
    text, expected = LOGS[log]
    (path := tmp_path / "output").write_bytes(PATTERNS[form](text))
    assert culprit(path) == [expected]
    if form == "CRLF" or not form.startswith(PASTED):
        filler = "step 1 | loss 2.31 | lr 0.0003 | 41.2 tokens/s | grad norm 0.98\n" * 2500
        path.write_bytes(PATTERNS[form](filler + text + filler))
        assert culprit(path) == [expected]


def test_a_part_of_a_large_log_may_end_anywhere(tmp_path, monkeypatch):
    text, expected = LOGS["exception"]
    (path := tmp_path / "output").write_text("step\n" * 60_000 + text + "step\n" * 10)
    for part in range(300_000, 300_000 + len(text), 97):
        monkeypatch.setattr(scan, "PART", part)
        assert culprit(path) == [expected]
        assert "(output:60007)" in hangscope.analyze(path).to_json()


def test_a_log_through_standard_input():
    verdict = Verdict(run("analyze", "-", "--json", input=LOGS["timeout"][0]))
    assert (verdict.exit_code, verdict.blames) == (1, ("rank-absent", {3: None}))
