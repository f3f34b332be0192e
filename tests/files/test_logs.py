import pytest
from left_behind import (
    TORCH,
    blames,
    bug_report,
    dump_signal,
    needs_shared,
    timeout,
    timeouts,
    torchrun_ends,
    traceback,
)

import hangscope

GLOO_TIMEOUT = (
    "RuntimeError: [gloo/unbound_buffer.cc:81] Timed out waiting 5000ms for recv operation"
)
GLOO_CLOSED = "RuntimeError: [gloo/transport/tcp/pair.cc:534] Connection closed by peer [::1]:5"
OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB"
ABSENT, EXITED, MISMATCH = "rank-absent", "rank-exited", "collective-mismatch"


def labelled(task, text):
    return "".join(f"{task}: {line}" for line in text.splitlines(keepends=True))


CASES = {
    **{
        f"the silent rank, torch {torch}": (
            timeouts([0, 1, 3], torch=torch) + torchrun_ends(4, 1),
            ("hang", (ABSENT, [2])),
        )
        for torch in (1.13, 2.4, 2.8)
    },
    "the last rank, which only the launcher names": (
        timeouts([0, 1, 2]) + torchrun_ends(4, 0),
        ("hang", (ABSENT, [3])),
    ),
    "a rank that answers the dump signal from one collective behind": (
        timeout(0) + dump_signal(1, 58, 57) + dump_signal(2, 57, 57) + dump_signal(3, 58, 57),
        ("hang", (ABSENT, [2])),
    ),
    "no one, where most ranks were ended before they spoke": (
        timeout(5) + torchrun_ends(8, 5),
        ("hang", (ABSENT, [])),
    ),
    "no one, from the log of one host of two": (
        timeouts(range(8, 16)) + torchrun_ends(8, 9, first=8),
        ("hang", (ABSENT, [])),
    ),
    "no one, where Ray has folded the lines": (
        timeout(0).replace("out.\n", "out. [repeated 2x across cluster]\n") + timeout(2),
        ("hang", (ABSENT, [])),
    ),
    "no one, where all waited in one collective": (
        timeouts(range(4)) + torchrun_ends(4, 1),
        ("hang", ("collective-stalled", [])),
    ),
    "a global rank, where the group's own differ": (
        "".join(timeout(4 + member, group=2, member=member) for member in (0, 2, 3))
        + timeouts(range(4), 9)
        + torchrun_ends(8, 4),
        ("hang", (ABSENT, [5])),
    ),
    "a global rank of a strided group": (
        "".join(timeout(1 + 2 * member, group=4, member=member) for member in (0, 1, 3))
        + timeouts([0, 2, 4, 6], 9),
        ("hang", (ABSENT, [5])),
    ),
    "no one, where old torch gives only ranks within groups": (
        timeouts([0, 1], torch=1.13) + timeout(2, member=0, torch=1.13) + torchrun_ends(4, 2),
        ("hang", (ABSENT, [])),
    ),
    "the rank in another operation": (
        timeouts([0, 1, 3]) + timeout(2, operation="BROADCAST"),
        ("hang", (MISMATCH, [2])),
    ),
    "the rank with another size": (
        timeouts([0, 2, 3]) + timeout(1, size=65),
        ("hang", (MISMATCH, [1])),
    ),
    "the rank at another line, from the tail of a log": (
        dump_signal(0, 58, 57)
        + "".join(
            f"[rank{rank}]:[E312 09:14:08.1 ProcessGroupNCCL.cpp:733] Stack trace of the failed "
            f"collective: \n#0 all_reduce from {TORCH}/distributed/distributed_c10d.py:3068\n"
            f"#1 {'probe' if rank == 3 else 'step'} from /srv/train.py:{9 + (rank == 3)}\n\n"
            for rank in (1, 2, 3)
        )
        + torchrun_ends(4, 0),
        ("hang", (MISMATCH, [3])),
    ),
    "an earlier exception": (
        traceback(2, OOM) + timeouts([0, 1, 3]) + torchrun_ends(4, 0),
        ("failed", (EXITED, [2])),
    ),
    "an exception, though that rank then timed out too": (
        traceback(2, OOM) + timeouts(range(4)),
        ("failed", (EXITED, [2])),
    ),
    "an exception with no prefix, by the launcher's word": (
        traceback(None, OOM) + torchrun_ends(4, 3, 1),
        ("failed", (EXITED, [3])),
    ),
    "a rank's own lost connection": (
        traceback(1, "ConnectionResetError: [Errno 104] Connection reset by peer") + timeout(0),
        ("failed", (EXITED, [1])),
    ),
    "not an error that follows a rank's own timeout": (
        timeouts([0, 1, 3]) + traceback(0, "RuntimeError: CUDA error: unspecified launch failure"),
        ("hang", (ABSENT, [2])),
    ),
    "not an exception that was caught and logged": (
        traceback(0, "ValueError: x").replace("<module>", "retry") + timeouts([0, 1, 3]),
        ("hang", (ABSENT, [2])),
    ),
    "a segfault on another host": (
        torchrun_ends(2, 3, -11, first=2, host="node2", launcher=500)
        + timeouts([0, 1])
        + torchrun_ends(2, 0),
        ("failed", (EXITED, [3])),
    ),
    "a task that Slurm saw run out of memory": (
        "slurmstepd: error: Detected 1 oom_kill event in StepId=7.0.\n"
        "srun: error: n2: task 2: Out Of Memory\n"
        + "".join(labelled(rank, timeout(rank)) for rank in (0, 1, 3))
        + "srun: error: n1: tasks 0-1: Aborted\nsrun: error: n2: task 3: Killed\n",
        ("failed", (EXITED, [2])),
    ),
    "not a task that is a launcher": (
        labelled(0, timeouts([0, 2, 3]) + torchrun_ends(4, 2))
        + "srun: error: n1: task 0: Exited with exit code 1\n",
        ("hang", (ABSENT, [1])),
    ),
    "the rank behind gloo's timeouts": (
        traceback(0, GLOO_TIMEOUT, call="all_reduce(x)")
        + traceback(2, GLOO_CLOSED, call="all_reduce(x)"),
        ("hang", (ABSENT, [1])),
    ),
    "the rank that a monitored barrier names": (
        traceback(
            0,
            "RuntimeError: [Rank 0]: Ranks 5 failed to pass monitoredBarrier in 2000 ms",
            call="monitored_barrier()",
        ),
        ("hang", (ABSENT, [5])),
    ),
    "two ranks that each receive first": (
        traceback(0, GLOO_TIMEOUT, call="recv(x, src=1)")
        + traceback(1, GLOO_TIMEOUT, 43, call="recv(x, src=0)"),
        ("hang", ("collective-cycle", [0, 1])),
    ),
    "no one, where the store was not joined": (
        traceback(
            None,
            "torch.distributed.DistStoreError: Timed out after 601 seconds waiting for clients. "
            "3/4 clients joined.",
            call="init_process_group('nccl')",
        ),
        ("hang", ("rendezvous-incomplete", [])),
    ),
    "the last attempt": (
        timeouts([0, 1, 3])
        + torchrun_ends(4, 0)
        + timeouts([0, 2, 3], 12)
        + torchrun_ends(4, 3).replace("process 10", "process 20").replace("pid: 10", "pid: 20"),
        ("hang", (ABSENT, [1])),
    ),
    "nothing in a healthy log": (
        "[rank0]: step 1 loss 2.3\n[rank2]: NCCL timeout is 600 s\nworld size: 4\ndone\n",
        ("inconclusive",),
    ),
    "no one in a job that ran out of time": (
        "slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 09:00:00 DUE TO TIME LIMIT ***\n"
        "srun: error: n1: tasks 0-3: Killed\n",
        ("inconclusive", ("time-limit", [])),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_names(tmp_path, name):
    text, expected = CASES[name]
    (tmp_path / "job.log").write_text(text)
    assert blames(tmp_path / "job.log") == expected


def test_an_earlier_attempt_can_be_chosen(tmp_path):
    (log := tmp_path / "job.log").write_text(CASES["the last attempt"][0])
    assert blames(log, attempt=1) == ("hang", (ABSENT, [2]))
    assert "started 2 times" in " ".join(hangscope.analyze(log).gaps)
    with pytest.raises(hangscope.HangscopeError, match="no attempt 3"):
        hangscope.analyze(log, attempt=3)


def test_the_logs_of_several_hosts_are_one_job_and_of_several_jobs_are_not(tmp_path):
    (tmp_path / "a.log").write_text(timeouts([0, 1]) + torchrun_ends(2, 0))
    (tmp_path / "b.log").write_text(timeout(3) + torchrun_ends(2, 3, first=2, host="node2"))
    (culprit,) = hangscope.analyze(tmp_path).findings[0]["culprits"]
    assert (culprit["rank"], culprit["host"], culprit["pid"]) == (2, "node2", 1000)
    (jobs := tmp_path / "jobs").mkdir()
    (jobs / "slurm-10.out").write_text(timeouts([0, 2, 3]))
    (jobs / "slurm-9.out").write_text(timeouts([0, 1, 3]))
    assert blames(jobs) == ("hang", (ABSENT, [1]))


@pytest.mark.parametrize("rest", ["", timeout(5) + torchrun_ends(8, 5)], ids=["alone", "timeout"])
def test_the_log_of_a_watched_job_points_to_its_incident(tmp_path, rest):
    bundle = "hangscope-incidents/incident-20260114-093012"
    (log := tmp_path / "job.log").write_text(f"2:       hangscope view {bundle}\n{rest}")
    report = hangscope.analyze(log).to_json()
    assert f"`hangscope analyze {bundle}`" in report
    assert "next time" not in report


def test_a_secret_in_a_log_stays_out_of_the_report(tmp_path):
    token = "hf_" + "A1b2" * 8
    (log := tmp_path / "job.log").write_text(traceback(1, f"ValueError: {token} was refused"))
    report = hangscope.analyze(log).to_json()
    assert "was refused" in report
    assert token not in report


@needs_shared
def test_a_public_report_in_which_torchrun_blames_the_victim():
    analysis = hangscope.analyze(bug_report("NCCL timeout on multi-gpu"))
    (finding,) = analysis.findings
    assert [(c["rank"], c["pid"]) for c in finding["culprits"]] == [(0, 1145)]
    assert (finding["waiting_ranks"], finding["confidence"]) == ([1], "possible")
    for text in ("broadcast #58", "one host", "victim", "hangscope attach"):
        assert text in analysis.to_json()
