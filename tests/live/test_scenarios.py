"""The bundled scenarios under real torchrun, through `hangscope demo`."""

import pytest
from harness import Verdict, hangscope

from hangscope.demo import scenario_source

SCENARIOS = [
    ("mismatch", "hang", "collective-mismatch", [0], "dist.all_gather("),
    ("uneven", "hang", "uneven-work", [2], "dist.barrier()"),
    ("cycle", "hang", "collective-cycle", [0, 1, 2], "dist.recv("),
    ("absent", "hang", "rank-absent", [1], "time.sleep("),
    ("stopped", "hang", "process-stopped", [2], "raise_signal("),
    ("exited", "hang", "rank-exited", [2], None),
    ("slow", "slow", "slow-rank", [0], None),
]


@pytest.mark.parametrize(
    ("scenario", "status", "code", "culprits", "text"),
    [SCENARIOS[0], *(pytest.param(*row, marks=pytest.mark.long) for row in SCENARIOS[1:])],
)
def test_names_the_rank_and_line(tmp_path, scenario, status, code, culprits, text):
    live = Verdict(hangscope("demo", scenario, "--json", "--out", tmp_path))
    found, lines = live.blames
    assert (live.exit_code, live.status, found, list(lines)) == (0, status, code, culprits)
    assert live.cause["waiting_ranks"] == sorted({0, 1, 2} - set(culprits))
    if text:
        source = scenario_source(scenario).splitlines()
        assert all(text in source[line - 1] for line in lines.values())
    assert live.gaps == ""

    saved = Verdict(hangscope("analyze", tmp_path, "--json"))
    assert saved.json == live.json
    assert saved.exit_code == (1 if status == "hang" else 0)


@pytest.mark.long
def test_a_training_job_is_healthy_and_the_demo_leaves_nothing(tmp_path):
    result = hangscope("demo", "healthy", cwd=tmp_path, env={"TMPDIR": str(tmp_path)})
    assert result.stdout.startswith("healthy: ranks 0-2 are advancing")
    assert list(tmp_path.iterdir()) == []
