"""Who is paused for native stacks, and who is given another's."""

from built import at, call, capture, rank, thread

from hangscope.model.capture import Handoff, NativeFrame, Process
from hangscope.verdict import share_native_stacks, worth_pausing


def job(depths):
    """Rank 0 is absent. A depth of 0 could not be read."""
    processes = [rank(0, len(depths), at(2), issued=8, syscall="sleep", wakes_in=900)]
    processes += [
        rank(r, len(depths), at(1), call("barrier"), issued=9) for r in range(1, len(depths))
    ]
    for process, depth in zip(processes, depths, strict=True):
        process.threads[0].syscall.depth = depth
    return capture(processes)


def paused(whole):
    wanted = worth_pausing(whole)
    return [p.rank for p in whole.processes if p.pid in wanted.get(p.host, ())]


def test_one_rank_stands_for_those_whose_stacks_are_as_deep():
    assert paused(job([64] * 20)) == [0, 1]
    assert paused(job([64, 64, 64, 80, 0, 0, 80])) == [0, 1, 3, 4, 5]


def test_frames_go_only_to_those_that_stand_alike_and_say_whose_they_are():
    whole = job([64, 64, 64, 80, 0])
    whole.processes[1].threads[0].native = frames = [NativeFrame("wait", "libtorch.so")]
    share_native_stacks(whole)
    shown = [(p.threads[0].native, p.threads[0].native_of) for p in whole.processes]
    assert shown == [([], ""), (frames, ""), (frames, "rank 1"), ([], ""), ([], "")]


def test_a_worker_whose_wait_is_known_is_not_paused():
    whole = job([64, 64])
    for pid in (200, 201):
        main = thread(pid, [at(7, "work")])
        whole.processes.append(
            Process("n0", pid, parent=101, role="worker", rank=1, threads=[main])
        )
    whole.processes[-1].threads[0].handoff = Handoff("queue item", "0x1")
    assert list(worth_pausing(whole)["n0"]) == [100, 101, 200]
