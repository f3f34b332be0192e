"""Who slows a job: on modelled timings, and on published traces."""

import json
import random

import pytest
import traces
from paced import EXTRA, paced

from hangscope.model import bundle
from hangscope.model.capture import Gpu
from hangscope.report import waiting
from hangscope.report.json_report import to_json
from hangscope.verdict import diagnose

CLOCKS = {
    "that agree": lambda _: 0,
    "that are far apart": lambda host: 37.3 * host * (-1) ** host,
    "that differ by less than a step": lambda host: 0.2 * (host == 1),
}


def late(*ranks, by=0.15, every=1, since=0, until=10**6):
    return lambda rank, step: by * (rank in ranks and step % every == 0 and since <= step < until)


def verdict(capture):
    diagnosis = diagnose(capture)
    return diagnosis.status, [rank for finding in diagnosis.findings for rank in finding.ranks]


@pytest.mark.parametrize("clock", CLOCKS.values(), ids=list(CLOCKS))
@pytest.mark.parametrize("extra", [late(19), late(19, by=0.6, every=4), late(19, since=25)])
def test_names_the_rank_its_cost_and_its_line(extra, clock):
    diagnosis = diagnose(paced(24, extra, clock=clock, noise=0.005, sees_ends=True))
    (finding,) = diagnosis.findings
    assert (diagnosis.status, finding.code, list(finding.ranks)) == ("slow", "slow-rank", [19])
    assert diagnosis.pace.slowdown == pytest.approx(1.3, abs=0.03)
    assert (finding.location.line, finding.fault, finding.bad_hosts) == (EXTRA.line, "unknown", [])


@pytest.mark.parametrize("clock", CLOCKS.values(), ids=list(CLOCKS))
@pytest.mark.parametrize(
    "extra",
    [
        pytest.param(late(), id="nobody"),
        pytest.param(late(3, by=0.04), id="under a tenth"),
        pytest.param(lambda rank, step: 0.3 * (rank == step % 24), id="by turns"),
        pytest.param(late(3, by=20, since=30, until=31), id="one checkpoint"),
        pytest.param(late(3, by=0.5, until=20), id="long ago"),
    ],
)
def test_healthy_jobs_have_a_pace_too(extra, clock):
    capture = paced(24, extra, clock=clock, noise=0.005, sees_ends=True)
    document = json.loads(to_json(diagnose(capture)))
    assert (document["status"], document["findings"]) == ("healthy", [])
    assert [row["rank"] for row in document["pace"]["ranks"]] == list(range(24))


@pytest.mark.parametrize("seed", range(20))
def test_noise_is_no_culprit(seed):
    size = random.Random(seed).choice([2, 3, 4, 16])
    assert verdict(paced(size, late(), noise=0.3, seed=seed)) == ("healthy", [])


def test_the_late_rank_is_the_one_that_does_not_wait():
    rows = json.loads(to_json(diagnose(paced(3, late(1, by=0.5)))))["pace"]["ranks"]
    assert [row["waiting"] for row in rows] == pytest.approx([0.5, 0, 0.5], abs=0.01)


def test_a_bundle_keeps_the_times(tmp_path):
    capture = paced(4, late(2))
    saved = bundle.load(bundle.save(capture, tmp_path))
    assert verdict(saved) == ("slow", [2])
    assert to_json(diagnose(saved)) == to_json(diagnose(capture))


def test_on_nccl_a_cpu_that_is_behind_may_cost_nothing():
    diagnosis = diagnose(paced(4, late(2), backend="nccl"))
    assert (diagnosis.status, diagnosis.pace.slowdown) == ("healthy", 1)
    assert "TORCH_NCCL_ENABLE_TIMING" in diagnosis.help[0]


@pytest.mark.parametrize("extra", [late(2, by=0.6, every=4), late(2, since=25)])
def test_on_nccl_it_counts_where_the_steps_grow_longer(extra):
    assert verdict(paced(4, extra, backend="nccl")) == ("slow", [2])


def with_gpus(clocks, masks):
    capture = paced(len(clocks), late(), backend="nccl")
    capture.hosts[0].gpus = [
        Gpu(p.rank, pids=[p.pid], megahertz=[clock] * 3, throttles=[mask] * 3)
        for p, clock, mask in zip(capture.processes, clocks, masks, strict=True)
    ]
    return capture


def test_a_gpu_that_is_too_hot_is_a_fault_of_its_host():
    (finding,) = diagnose(with_gpus([1980, 990, 1980, 1965], [0, 0x24, 4, 4])).findings
    assert (list(finding.ranks), finding.fault, finding.bad_hosts) == ([1], "gpu", ["n0"])
    assert "too hot" in finding.evidence[0]


@pytest.mark.parametrize(
    ("clocks", "masks"), [([1700, 1650, 1720], [4, 4, 4]), ([1980, 345, 1980], [0, 1, 0])]
)
def test_a_power_limit_that_all_are_at_and_an_idle_gpu_are_none(clocks, masks):
    assert verdict(with_gpus(clocks, masks)) == ("healthy", [])


@pytest.mark.parametrize("most", [5, 20, 64])
@pytest.mark.parametrize("culprits", [(0,), (301,), (511,), (17, 300), tuple(range(3, 512, 8))])
def test_the_picture_has_every_rank_once_and_culprits_apart(culprits, most):
    pace = diagnose(paced(512, late(*culprits), steps=12)).pace
    bands = waiting.bands(pace, list(pace.waiting), most)
    assert len(bands) <= most
    assert sorted(rank for band in bands for rank in band.ranks) == list(range(512))
    assert sorted(r for band in bands if band.is_culprit for r in band.ranks) == list(culprits)
    assert all(max(band.cells) < 5 if band.is_culprit else min(band.cells) > 15 for band in bands)


@pytest.mark.skipif(not traces.FOLDER.exists(), reason="needs the published traces")
@pytest.mark.parametrize("skew", [0, 1.7])
def test_published_traces(skew):
    worker, stage, lengths = (diagnose(traces.capture_of(n, skew=skew)) for n in ("AR", "ST", "SE"))
    assert list(worker.findings[0].ranks) == [0]
    assert worker.pace.slowdown == pytest.approx(1.97, abs=0.1)
    assert stage.summary.startswith("the last pipeline stage")
    assert all(len(finding.ranks) > 1 for finding in lengths.findings)


@pytest.mark.parametrize("seed", range(8))
def test_two_hosts_that_are_late_by_turns_when_no_end_is_on_record(seed):
    capture = paced(
        16, lambda r, step: 0.3 * (r // 8 == step % 2), steps=12, noise=0.002, seed=seed
    )
    assert verdict(capture) == ("healthy", [])


@pytest.mark.parametrize(("steps", "answer"), [(1, ("healthy", [])), (10, ("slow", [1]))])
def test_by_glances_alone_one_long_step_is_not_the_pace(steps, answer):
    capture = paced(2, late(1))
    for process in capture.processes:
        step = (b"\0" * (10 // steps)).ljust(100 // steps, b"\1" if process.rank else b"\2")
        process.history, process.profile.ticks, process.profile.seconds = None, step * steps, 5.0
    assert verdict(capture) == answer
