"""Real jobs that one rank slows, under `attach`, `analyze` and their faces in Python."""

import json

import pytest
from catalogue.nccl import nccl
from harness import Verdict, hangscope
from planted import HEALTHY, SLOW, Plan, blamed

import hangscope as library

QUICK = ("seldom", "groups", "turns", "overlapped")
KINDS = [
    pytest.param(kind, marks=[] if kind in QUICK else pytest.mark.long) for kind in SLOW + HEALTHY
]


@pytest.mark.quick_variants("seldom")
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


@pytest.mark.extended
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


ON_GPUS = """
    cpu, gpu, more = time.sleep, lambda s: torch.cuda._sleep(int(1e9 * s)), 0.15 * (rank == 1)
    for step in range(10**6):
        step == 16 and ready()
        {}
        {}
        dist.all_reduce(x)
        {}
"""
SELDOM = "step % 8 or wait()"
STEPS = {
    "a late CPU": ([1], False, "cpu(0.2 + more)", "gpu(0.01)", "wait()"),
    "a slow GPU": ([1], True, "", "gpu(0.2 + more)", "wait()"),
    "a slow GPU that each waits for": ([1], False, "gpu(0.2 + more)", "x[0].item()", "wait()"),
    "a CPU whose GPU has a queue": ([], False, "cpu(more)", "gpu(0.3)", SELDOM),
    "the same, timed": ([], True, "cpu(more)", "gpu(0.3)", SELDOM),
    "a CPU whose GPU is at work": ([], False, "gpu(0.3)", "cpu(more)", "wait()"),
    "one that logs the loss": ([], False, "gpu(0.3)", "rank and x[0].item()", "wait()"),
}


@pytest.mark.nccl
@pytest.mark.parametrize("name", STEPS)
def test_on_nccl(new_job, monkeypatch, name):
    culprits, is_timed, *lines = STEPS[name]
    monkeypatch.setenv("TORCH_NCCL_ENABLE_TIMING", str(int(is_timed)))
    verdict = nccl(name, None, (), ON_GPUS.format(*lines), ranks=2).start(new_job()).diagnose()
    assert (verdict.status, blamed(verdict)) == ("slow" if culprits else "healthy", culprits)
