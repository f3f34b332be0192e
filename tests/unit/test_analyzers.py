"""Rules, on built captures."""

import random

from built import at, blames, call, capture, group, on_gpu, one_odd_rank, rank, thread
from hypothesis import given
from hypothesis import strategies as st

from hangscope.model.capture import Frame, Gap, Process, Sample
from hangscope.model.ranks import RankSet
from hangscope.verdict import diagnose, needs_more_samples, worth_pausing


def asleep(number, size, line=9, **how):
    return rank(number, size, at(line), syscall="sleep", wakes_in=900, **how)


def test_one_rank_in_thousands():
    assert blames(one_odd_rank(4096, odd=77)) == [("collective-mismatch", "77")]


def test_a_tie_blames_both_sides():
    assert blames(one_odd_rank(2, odd=0)) == [("collective-mismatch", "0-1")]


def test_two_threads_in_one_group_race_unless_both_wait_for_an_absent_rank():
    def racing(number):
        process = rank(number, 2, at(3), call("barrier"), issued=2)
        process.threads.append(thread(900, [at(7, "save"), call("all_gather")]))
        return process

    assert blames([racing(0), racing(1)]) == [("collective-mismatch", "0-1")]
    assert blames([racing(0), rank(1, 2, at(2), issued=0)]) == [("rank-absent", "1")]


def test_like_causes_are_one_finding_and_unlike_ones_are_two():
    waiting = [rank(r, 5, at(3), call("barrier")) for r in (0, 1)]
    stuck = [asleep(2, 5), asleep(3, 5), asleep(4, 5, line=20)]
    assert blames(waiting + stuck) == [("rank-absent", "2-3"), ("rank-absent", "4")]


def test_a_long_pipeline_ends_at_its_last_stage():
    stages = [rank(r, 3000, at(3), call("recv", src=r + 1)) for r in range(2999)]
    finding = diagnose(capture([*stages, asleep(2999, 3000)])).root_cause
    assert (str(finding.ranks), str(finding.waiting_ranks)) == ("2999", "0-2998")
    assert len(finding.chain) == 4


def test_peers_given_by_group_rank_are_made_global():
    pair = [group("1", RankSet.of(1, 2))]
    processes = [
        asleep(0, 3),
        rank(1, 3, at(3), call("recv", group="1", group_src=1), groups=pair),
        asleep(2, 3, line=12, groups=pair),
    ]
    assert blames(processes) == [("rank-absent", "2")]


def test_differing_tags_are_a_cycle_and_equal_ones_a_stall():
    def pair(tag):
        return [
            rank(0, 2, at(3), call("send", dst=1, tag=tag)),
            rank(1, 2, at(5), call("recv", src=0)),
        ]

    assert blames(pair(tag=7)) == [("collective-cycle", "0-1")]
    assert blames(pair(tag=0)) == [("collective-stalled", "")]


BRANCHES = """\
def main():
    if rank == 0:
        dist.all_reduce(a)
    else:
        dist.all_reduce(b)
    dist.all_reduce(c)
"""


def test_call_sites_belong_together_only_as_branches_of_one_exchange():
    def job(others):
        return [rank(r, 3, at(others if r else 3), call("all_reduce"), issued=4) for r in range(3)]

    assert blames(job(others=5), BRANCHES) == [("collective-stalled", "")]
    assert blames(job(others=6), BRANCHES) == [("collective-mismatch", "0")]


LOOP = """\
def main():
    prepare()
    for step in steps:
        if step % 10 == 0:
            dist.all_reduce(a)
    finish()
"""


def test_a_rank_past_the_loop_had_less_work_but_one_before_it_is_absent():
    looping = [rank(r, 3, at(5), call("all_reduce")) for r in (0, 1)]
    assert blames([*looping, asleep(2, 3, line=6)], LOOP) == [("uneven-work", "2")]
    assert blames([*looping, asleep(2, 3, line=2)], LOOP) == [("rank-absent", "2")]


def test_gpu_waits_on_different_lines_are_no_mismatch():
    assert blames([on_gpu(r, 3, line=3 + r) for r in range(3)]) == [("collective-stalled", "")]


def test_a_rank_that_has_issued_less_is_blamed_only_if_it_does_not_wait_too():
    victims = [on_gpu(r, 3, line=3 + r, issued=58) for r in (0, 1)]
    assert blames([*victims, asleep(2, 3, issued=57, backend="nccl")]) == [("rank-absent", "2")]
    assert blames([*victims, on_gpu(2, 3, line=3, issued=57)]) == [("collective-stalled", "")]


def test_a_lone_nccl_barrier_against_ranks_that_went_on():
    odd = rank(0, 3, at(9), call("barrier"), issued=58, backend="nccl", busy=True)
    victims = [on_gpu(r, 3, line=3, issued=61) for r in (1, 2)]
    assert blames([odd, *victims]) == [("collective-mismatch", "0")]


def test_an_item_call_shows_a_gpu_wait_without_native_stacks():
    victims = [rank(r, 3, at(1), backend="nccl", busy=True) for r in (0, 1)]
    assert blames([*victims, asleep(2, 3)], "total += loss.item()") == [("rank-absent", "2")]


def test_a_gpu_job_whose_count_grows_is_healthy_at_one_line():
    processes = [on_gpu(r, 2, line=3, issued=58) for r in range(2)]
    for process in processes:
        process.groups[0].issued[-1] = (1.5, 59)
    assert diagnose(capture(processes)).status == "healthy"
    assert worth_pausing(capture(processes)) == {}


def test_a_handle_that_no_native_stack_explains_is_not_taken_for_an_absent_rank():
    processes = [rank(0, 3, at(2), call("barrier")), rank(1, 3, at(1)), asleep(2, 3, line=3)]
    assert blames(processes, "work.wait()\ndist.barrier()\ntime.sleep(n)") == [("rank-absent", "2")]


def test_doubt_is_watched_for_longer_than_proof():
    assert needs_more_samples(capture([on_gpu(r, 2, line=3) for r in range(2)]), watched=10)
    assert not needs_more_samples(capture(one_odd_rank(3, odd=1)), watched=1.5)


def test_stillness_is_watched_anew_after_the_pause_of_another_capture():
    processes = [rank(0, 2, at(2), call("barrier"), issued=1), asleep(1, 2, line=3)]
    assert not needs_more_samples(capture(processes), watched=1.5)
    processes[0].threads[0].samples[0].state = "t"
    assert needs_more_samples(capture(processes), watched=1.5)


def test_a_timer_thread_that_is_caught_awake_is_not_at_work():
    process, native = rank(0, 1, at(1)), thread(7, [])
    process.threads.append(native)
    native.samples = [Sample(0, "S", 3_000_000, 114), Sample(1, "R", 6_000_000, 212)]
    native.samples.append(Sample(1.5, "R", 7_000_000, 261))
    assert "busy" not in diagnose(capture([process])).summary
    native.samples[-1].switches = 115  # starved of the processor, and not asleep
    assert "which is busy in one call" in diagnose(capture([process])).summary


def test_ranks_on_other_hosts_are_neither_blamed_nor_cleared():
    diagnosis = diagnose(capture([rank(r, 16, at(3), call("barrier")) for r in range(8)]))
    assert (diagnosis.status, diagnosis.findings) == ("inconclusive", [])
    assert diagnosis.gaps[0].startswith("ranks 8-15: not found here")


def test_a_mismatch_stands_though_other_hosts_were_not_seen():
    finding = diagnose(capture(one_odd_rank(16, odd=2)[:8])).root_cause
    assert (finding.code, str(finding.ranks), finding.confidence) == (
        "collective-mismatch",
        "2",
        "likely",
    )


def test_one_wrong_dump_of_a_thread_that_never_ran_changes_nothing():
    processes = one_odd_rank(3, odd=1)
    processes[0].threads[0].stacks.append([at(99)])
    processes[0].threads[0].samples[1].stack = 1
    assert blames(processes) == [("collective-mismatch", "1")]


def test_a_stack_cut_short_by_a_running_thread_makes_no_deadlock():
    futures = "/usr/lib/python3.13/concurrent/futures"
    waits = [at(1), Frame(f"{futures}/_base.py", 1, "result")]
    task = [Frame(f"{futures}/thread.py", 1, name) for name in ("_worker", "run")]
    process = Process("n0", 1, threads=[thread(1, waits), thread(2, task + waits)])
    assert blames([process]) == [("lock-deadlock", "")]
    process.threads.append(thread(3, [at(9, "<genexpr>")], busy=True))
    assert blames([process]) == []


def test_a_gap_that_many_ranks_share_is_told_once():
    processes = one_odd_rank(64, odd=1)
    for process in processes:
        process.gaps = [Gap("no native stacks", "try again")]
    assert diagnose(capture(processes)).gaps == ["ranks 0-63: no native stacks; try again"]


@st.composite
def any_job(draw):
    size = draw(st.integers(1, 5))
    operations = ["barrier", "all_reduce", "broadcast", "send", "recv", "new_group", None]
    processes = []
    for number in range(size):
        name, peer = draw(st.sampled_from(operations)), draw(st.integers(-1, size))
        frames = [at(draw(st.integers(1, 6))), *([call(name, src=peer, dst=peer)] if name else [])]
        how = {
            "issued": draw(st.sampled_from([None, 1, 2])),
            "state": draw(st.sampled_from(["alive"] * 5 + ["stopped", "zombie", "ended"])),
            "busy": draw(st.booleans()),
            "moving": draw(st.booleans()),
            "native": draw(st.sampled_from([[], [], ["cuStreamSynchronize"]])),
        }
        if draw(st.integers(0, 9)):
            processes.append(
                rank(number, size, *frames[: draw(st.sampled_from([0, 2, 2, 2]))], **how)
            )
    return processes


@given(any_job())
def test_any_job_gets_one_diagnosis_whatever_the_order_and_no_victim_is_a_culprit(processes):
    diagnosis = diagnose(capture(processes, LOOP))
    shuffled = random.Random(0).sample(processes, len(processes))
    assert sorted(blames(shuffled, LOOP)) == sorted(blames(processes, LOOP))
    assert not any(finding.ranks & finding.waiting_ranks for finding in diagnosis.findings)
    assert diagnosis.status not in ("hang", "slow") or diagnosis.findings
