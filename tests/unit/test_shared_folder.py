"""Many jobs and users save in one folder. No hang is lost there, and no two jobs are mixed."""

import os
import stat

import pytest
from built import at, capture, one_odd_rank, rank, thread
from harness import Verdict, hangscope

from hangscope.capturing.saving import save_somewhere
from hangscope.collectors.files.paths import read_paths
from hangscope.model import bundle
from hangscope.model.capture import Capture, Incident, Process
from hangscope.model.ranks import RankSet
from hangscope.verdict import diagnose
from hangscope.watchdog.keeping import PREFIX, Keeper, own_folder, shows_nothing_wrong


def save(folder, processes, *, host=None, job=None, point=None, pids=0, **verdict):
    for process in processes:
        process.host, process.pid = host or process.host, process.pid + pids
        process.threads[0].tid, process.meeting_point = process.pid, point
        process.environment = {"SLURM_JOB_ID": str(job)} if job else {}
    made = capture(processes)
    made.hosts[0].incident = Incident("stall", 1.0, 2.0, "collective")
    return bundle.save(made, folder, PREFIX, **verdict)


def hung(folder, **options):
    return save(folder, one_odd_rank(3, odd=1), status="hang", **options)


def healthy(folder, **options):
    advancing = [rank(r, 3, at(1), busy=True, moving=True) for r in range(3)]
    return save(folder, advancing, status="healthy", is_routine=True, **options)


def keep(keeper, saved):
    keeper.add(saved)
    keeper.prune()
    return saved


def test_other_jobs_never_prune_a_hang_and_the_folder_stays_bounded(tmp_path):
    hangs = [keep(Keeper(2), hung(tmp_path)) for _ in range(3)]
    cancelled = [keep(Keeper(2), healthy(tmp_path)) for _ in range(6)]
    assert set(tmp_path.iterdir()) == {*hangs, *cancelled[-2:]}


def test_a_job_drops_its_own_routine_captures_before_its_hangs(tmp_path):
    keeper = Keeper(3)
    for make in (healthy, hung, hung, healthy, hung, healthy, healthy):
        keep(keeper, make(tmp_path))
    assert sorted(
        bundle.read_manifest((f / bundle.MANIFEST).read_bytes, "").status
        for f in tmp_path.iterdir()
    ) == ["hang", "hang", "healthy"]


@pytest.mark.parametrize(
    ("trigger", "silence", "is_hung", "is_routine"),
    [
        ("signal", 5, False, True),
        ("signal", 5, True, False),
        ("signal", 500, False, False),
        ("request", 5, False, False),
    ],
)
def test_only_a_cancelled_job_in_a_passing_wait_is_routine(trigger, silence, is_hung, is_routine):
    waiting = Process("n0", 100, threads=[thread(100, [at(1)])])
    made = capture(one_odd_rank(3, odd=1) if is_hung else [waiting])
    made.hosts[0].incident = Incident(trigger, 120.0, silence, "activity")
    assert shows_nothing_wrong(made, diagnose(made)) == is_routine


def test_a_bundle_that_does_not_say_what_it_shows_is_never_pruned(tmp_path):
    older = save(tmp_path, one_odd_rank(3, odd=1))
    for _ in range(3):
        keep(Keeper(1), healthy(tmp_path))
    assert older.exists()


@pytest.mark.parametrize(("project", "made"), [(0o755, 0o700), (0o2775, 0o3770)])
def test_the_folder_is_as_shared_as_its_project_and_each_bundle_is_private(tmp_path, project, made):
    tmp_path.chmod(project)
    saved = hung(tmp_path / "out")
    assert stat.S_IMODE(saved.parent.stat().st_mode) == made
    assert {path.stat().st_mode & 0o077 for path in [saved, *saved.rglob("*")]} == {0}


def test_a_folder_that_another_user_has_closed_gets_a_sibling(tmp_path, monkeypatch):
    (tmp_path / "out").mkdir()
    monkeypatch.setattr(os, "geteuid", lambda: 3002)
    monkeypatch.setattr(os, "access", lambda path, _: path == tmp_path)
    assert own_folder(tmp_path / "out") == tmp_path / "out-3002"


@pytest.mark.parametrize("job", [None, 7])
def test_the_parts_of_one_job_are_joined(tmp_path, job):
    ranks = one_odd_rank(16, odd=9)
    for part in (ranks[:8], ranks[8:]):
        save(tmp_path, part, job=job, point="n0:29500")
    whole = read_paths([tmp_path])
    assert (whole.ranks, whole.gaps) == (RankSet.span(0, 16), [])


@pytest.mark.parametrize(
    "other", [{"job": 8, "point": "n0:29500"}, {"job": 7, "point": "n1:29501"}], ids=str
)
def test_parts_of_two_jobs_are_not_joined_though_their_ranks_would_fit(tmp_path, other):
    ranks = one_odd_rank(16, odd=9)
    first = save(tmp_path, ranks[:8], job=7, point="n0:29500")
    second = save(tmp_path, ranks[8:], **other)
    taken = read_paths([tmp_path])
    assert taken.ranks == RankSet.span(8, 16)
    assert taken.gaps[0].problem.index(str(second)) < taken.gaps[0].problem.index(f"{first} (")


@pytest.mark.parametrize("log", ["slurm-101.out", "train.log"])
def test_a_log_leads_to_its_own_jobs_incident(tmp_path, log):
    own = hung(tmp_path / "out", host="n1", job=101)
    healthy(tmp_path / "out", host="n1", job=103, pids=50)
    said = f"more: hangscope view out/{own.name}" if log == "train.log" else "step 1"
    (tmp_path / log).write_text(f"{said}\n")
    verdict = Verdict(hangscope("analyze", log, "out", "--json", cwd=tmp_path))
    assert (verdict.status, "job 103 on n1, healthy" in verdict.gaps) == ("hang", True)


def test_a_log_takes_no_other_jobs_incident(tmp_path):
    healthy(tmp_path, job=103)
    (tmp_path / "slurm-101.out").write_text("step 1\n")
    verdict = Verdict(hangscope("analyze", tmp_path, "--json"))
    assert verdict.status == "inconclusive"
    assert "no bundle here is of the log's job" in verdict.gaps


@pytest.mark.parametrize("damage", [b'{"hangscope_bun', b"", b"[]", None])
def test_a_bundle_without_its_manifest_is_read_and_the_gap_named(tmp_path, damage):
    manifest = hung(tmp_path) / bundle.MANIFEST
    manifest.unlink() if damage is None else manifest.write_bytes(damage)
    verdict = Verdict(hangscope("analyze", manifest.parent, "--json"))
    assert (verdict.status, verdict.gaps.split()[:2]) == ("hang", ["manifest.json", "is"])


def test_a_folder_that_cannot_be_written_is_named_with_its_remedy(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setattr(bundle.tempfile, "tempdir", str(tmp_path))
    made = Capture()
    assert save_somewhere(made, tmp_path / "file/out").is_relative_to(tmp_path)
    assert made.gaps[0].remedy == "pass a folder that you can write in to --out"
