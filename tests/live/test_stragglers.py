"""Real jobs that one rank slows, under `attach`, `analyze` and their faces in Python."""

import json

import pytest
from harness import Verdict, hangscope
from planted import HEALTHY, SLOW, Plan, blamed

import hangscope as library

QUICK = ("seldom", "groups", "turns", "overlapped")
KINDS = [
    pytest.param(kind, marks=[] if kind in QUICK else pytest.mark.long) for kind in SLOW + HEALTHY
]


@pytest.mark.parametrize("kind", KINDS)
def test_a_planted_delay(new_job, kind):
    delay = {"slight": 0.01, "crowded": 0, "balanced stages": 0}.get(kind, 0.2)
    plan = Plan(kind, size=4, delay=delay, steps=16)
    verdict = (job := plan.start(new_job())).diagnose()
    status = "slow" if plan.culprits else "healthy"
    assert (verdict.status, verdict.exit_code, blamed(verdict)) == (status, 0, plan.culprits)
    assert len(verdict.json["pace"]["ranks"]) == 4
    if plan.culprits:
        assert verdict.cause["culprits"][0]["line"] == plan.line(job)
    assert Verdict(hangscope("analyze", job.out, "--json")).json == verdict.json


@pytest.mark.long
def test_a_job_that_has_just_begun_is_watched_until_it_shows(new_job):
    job = Plan("sleep", base=0.5, delay=0.25, steps=1).start(new_job())
    assert blamed(job.diagnose()) == [1]


def test_in_python_and_in_the_other_formats(new_job):
    plan = Plan("sleep", base=0.1, delay=0.2, steps=12)
    job = plan.start(new_job())
    analysis = library.attach(job.pid, out=job.out)
    assert [(c["rank"], c["line"]) for c in analysis.findings[0]["culprits"]] == [
        (1, plan.line(job))
    ]
    assert library.analyze(analysis.bundle).pace == analysis.pace
    for rows in (analysis.collectives(), library.analyze(analysis.bundle).collectives()):
        assert set(rows.file) == {str(job.script)}
        by_number = rows.pivot(index="number", columns="rank", values="issued").dropna()
        assert (by_number.idxmax(axis="columns") == 1).mean() > 0.5

    assert json.loads(job.attach("--format", "json").stdout)["job"]["versions"]["torch"]
    for form in ("markdown", "html"):
        page = job.attach("--format", form).stdout
        assert all(word in page for word in ("When", "train.py", "Versions", "slow-rank"))
    assert blamed(plan.dumped(job)) == [1]


def test_attach_from_python_refuses_as_the_command_does():
    with pytest.raises(library.HangscopeError, match="4194304"):
        library.attach(4194304)
