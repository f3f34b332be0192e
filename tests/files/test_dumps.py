import os
import pickle
import shutil

import pytest
from left_behind import SHARED, Dumps, blames, needs_shared, timeout

import hangscope

ABSENT = "rank-absent"
GRID = {"1": [0, 1, 2, 3], "2": [4, 5, 6, 7], **{str(3 + i): [i, i + 4] for i in range(4)}}


def grid_without_rank_6():
    """Its tensor-parallel group waits for it, and the other one for those."""
    dumps = Dumps(8, GRID)
    for name, ranks in [*GRID.items()] * 20:
        dumps.issue(ranks, group=name)
    dumps.issue(GRID["1"], group="1").issue([4, 5, 7], group="2", state="scheduled")
    for rank in range(4):
        dumps.issue([rank], group=str(3 + rank), state="scheduled")
    return dumps


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"as_json": True},
        {"keep": 3},
        {"without": [6]},
        {"without": [1]},
        {"without": [1, 6]},
        {"name": "job77_rank{}_v2.pkl"},
        {"name": "run-3/rank_{}/trace"},
    ],
    ids=str,
)
def test_follows_waits_across_groups_to_the_rank_at_the_end(tmp_path, options):
    assert blames(grid_without_rank_6().write(tmp_path, **options)) == ("hang", (ABSENT, [6]))


def test_one_dump_of_many_names_no_one(tmp_path):
    grid_without_rank_6().write(tmp_path, without=range(1, 8))
    assert blames(tmp_path) == ("hang", (ABSENT, []))


def test_a_log_stands_in_for_a_missing_dump(tmp_path):
    grid_without_rank_6().write(tmp_path, without=[5, 6])
    (tmp_path / "job.log").write_text(timeout(5, 21, group=2, member=1))
    assert blames(tmp_path) == ("hang", (ABSENT, [6]))


def test_follows_a_pipeline_whose_ranks_are_local_to_their_groups(tmp_path):
    dumps = Dumps(6, {"1": [5, 3, 1], "2": [0, 2, 4]}).issue(range(6))
    dumps.transfer(5, ("recv", 3), group="1").transfer(3, ("recv", 1), group="1")
    dumps.issue([0, 2, 4], state="scheduled")
    assert blames(dumps.write(tmp_path)) == ("hang", (ABSENT, [1]))


def test_follows_batches_of_transfers_round_a_ring(tmp_path):
    dumps = Dumps(5)
    for state, ranks in (("completed", range(5)), ("scheduled", (0, 1, 3, 4))):
        for rank in ranks:
            dumps.transfer(rank, ("send", (rank + 1) % 5), ("recv", (rank - 1) % 5), state=state)
    assert blames(dumps.write(tmp_path)) == ("hang", (ABSENT, [2]))


def test_an_early_receive_makes_no_cycle(tmp_path):
    dumps = Dumps(3, {"1": [0, 1], "2": [0, 2]}).issue(range(3))
    dumps.transfer(0, ("recv", 1)).issue([0], group="2", state="scheduled")
    dumps.issue([1], group="1", state="scheduled")
    assert blames(dumps.write(tmp_path)) == ("hang", (ABSENT, [2]))


def test_groups_used_in_different_orders_are_a_cycle(tmp_path):
    dumps = Dumps(2, {"1": [0, 1], "2": [0, 1]})
    for rank, order in enumerate(("12", "21")):
        for group in order:
            dumps.issue([rank], group=group, state="scheduled")
    assert blames(dumps.write(tmp_path)) == ("hang", ("collective-cycle", [0, 1]))


@pytest.mark.parametrize("odd", [{"operation": "broadcast"}, {"size": 65}], ids=str)
def test_names_the_rank_that_disagrees(tmp_path, odd):
    dumps = Dumps(4).issue([0, 1, 3], state="scheduled").issue([2], state="scheduled", **odd)
    assert blames(dumps.write(tmp_path)) == ("hang", ("collective-mismatch", [2]))


def test_where_all_have_issued_it_the_gpu_that_did_not_start_is_named(tmp_path):
    dumps = Dumps(4).issue([0, 1, 3], state="started").issue([2], state="scheduled")
    assert blames(dumps.write(tmp_path / "a")) == ("hang", (ABSENT, [2]))
    dumps = Dumps(4).issue(range(4), state="scheduled")
    assert blames(dumps.write(tmp_path / "b")) == ("hang", ("collective-stalled", []))


def test_an_entry_that_was_never_retired_hides_nothing(tmp_path):
    dumps = Dumps(3).issue(range(3), state="scheduled").issue(range(3))
    assert blames(dumps.issue([0, 2], state="scheduled").write(tmp_path)) == ("hang", (ABSENT, [1]))


def test_gloo_retires_what_timed_out_and_its_dumps_still_name_the_rank(tmp_path):
    dumps = Dumps(4, backend="gloo").issue(range(4)).issue([0, 1, 2])
    assert blames(dumps.write(tmp_path / "a")) == ("hang", (ABSENT, [3]))
    dumps = Dumps(4, backend="gloo").issue([0, 1, 2], "broadcast").issue([3]).issue([0, 2])
    assert blames(dumps.write(tmp_path / "b")) == ("hang", ("collective-mismatch", [3]))


def test_a_gloo_rank_whose_only_peer_left_no_dump_is_not_blamed(tmp_path):
    dumps = Dumps(4, {"1": [2, 3], "2": [0, 2]}, backend="gloo").issue(range(4))
    dumps.issue([0, 2], group="2").issue([2], group="1").issue([0], group="2")
    assert blames(dumps.write(tmp_path, without=[3])) == ("hang", (ABSENT, []))


def test_the_dumps_of_a_healthy_job_name_no_one(tmp_path):
    dumps = Dumps(3).issue(range(3)).issue([0, 1]).issue([2], state="scheduled")
    assert blames(dumps.write(tmp_path)) == ("inconclusive",)


@pytest.mark.parametrize("size", [0, 1, 40, 900])
def test_a_dump_that_is_cut_short_is_a_named_gap(tmp_path, size):
    os.truncate(grid_without_rank_6().write(tmp_path) / "trace_1", size)
    assert blames(tmp_path) == ("hang", (ABSENT, [6]))
    assert any("trace_1" in gap for gap in hangscope.analyze(tmp_path).gaps)


def test_loading_a_pickle_runs_no_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    dumps = grid_without_rank_6()
    (dumps.write(tmp_path) / "trace_1").write_bytes(pickle.dumps({"entries": [Trap()]}, 2))
    assert any("holds only data" in gap for gap in hangscope.analyze(tmp_path).gaps)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("kind", ["gztar", "zip"])
def test_opens_from_an_archive(tmp_path, kind):
    packed = shutil.make_archive(tmp_path / "d", kind, grid_without_rank_6().write(tmp_path / "d"))
    assert blames(packed) == ("hang", (ABSENT, [6]))


def test_gives_data_frames(tmp_path):
    analysis = hangscope.analyze(grid_without_rank_6().write(tmp_path))
    pending = analysis.collectives().query("not done")
    assert sorted(pending["rank"]) == [0, 1, 2, 3, 4, 5, 7]
    assert len(analysis.collectives(history=100).query("rank == 6")) == 40
    threads = analysis.threads().set_index("rank")
    assert (threads.line[4], threads.activity[4]) == (7, "all_reduce #21 (group 2)")


@needs_shared
@pytest.mark.parametrize("trace", ["gpu_error_2nd", "lock_gil_1st"])
def test_real_megatron_jobs_with_injected_faults(trace):
    assert blames(*SHARED.glob(f"nvrx/{trace}/_dump_*")) == ("hang", (ABSENT, [9, 14]))


@pytest.mark.parametrize(
    ("late", "seconds", "status", "blamed"),
    [
        (None, 3, "inconclusive", []),
        (None, 15, "hang", [2]),
        (None, 60, "hang", [2]),
        (2, 3, "slow", [2]),
        (1, 3, "inconclusive", []),
        (1, 60, "hang", [2]),
    ],
)
def test_dumps_show_a_hang_only_some_time_after_the_last_step(
    tmp_path, late, seconds, status, blamed
):
    dumps = Dumps(3, backend="gloo")
    for _ in range(20):
        dumps.issue(range(3))
    dumps.issue([0, 1], state="scheduled")
    for rank, entries in dumps.entries.items():
        for step, entry in enumerate(entries, -20):
            entry["time_created_ns"] = int((1.8e9 + step / 2 - 0.2 * (rank != late)) * 1e9)
    for path in dumps.write(tmp_path).iterdir():
        os.utime(path, (0, 1.8e9 + seconds))
    analysis = hangscope.analyze(tmp_path)
    ranks = [culprit["rank"] for finding in analysis.findings for culprit in finding["culprits"]]
    assert (analysis.status, ranks) == (status, blamed)
    if status == "hang":
        assert analysis.findings[0]["confidence"] == ("possible" if seconds < 30 else "likely")
