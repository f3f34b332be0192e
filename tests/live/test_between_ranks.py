"""Real gloo jobs that hang between ranks."""

import os
import signal
import subprocess

import pytest
from harness import needs, needs_root, wait_until

CALLS = {
    "all_gather_object": "dist.all_gather_object([None] * 3, rank)",
    "broadcast_object_list": "dist.broadcast_object_list([None], src=0)",
    "gather_object": "dist.gather_object(rank, [None] * 3, dst=1)",
    "all_to_all_single": "dist.all_to_all_single(torch.ones(3), torch.ones(3))",
    "barrier": "dist.barrier(async_op=True).wait()",
}


@pytest.mark.long
@pytest.mark.parametrize("name", CALLS)
def test_blames_the_rank_in_another_collective(ranks, name):
    job = ranks(f"""
        ready()
        if rank == 1:
            {CALLS[name]}  # culprit
        dist.all_reduce(x)
    """)
    verdict = job.diagnose()
    assert verdict.blames == ("collective-mismatch", {1: job.line()})
    assert verdict.cause["summary"] == f"rank 1 is in {name}, ranks 0,2 in all_reduce"
    assert (verdict.cause["confidence"], verdict.exit_code) == ("confirmed", 1)


@pytest.mark.long
def test_blames_the_rank_that_skipped_a_broadcast_and_not_its_root(ranks):
    # Rank 1 has received and gone on, so by stacks alone the root is the odd one out.
    job = ranks("""
        ready()
        if rank != 2:
            dist.broadcast(x, src=0)
        dist.all_reduce(x)  # culprit
    """)
    assert job.diagnose().blames == ("collective-mismatch", {2: job.line()})


@pytest.mark.long
def test_ranks_spread_by_a_late_receiver_are_no_mismatch(ranks):
    job = ranks("""
        ready()
        if rank == 2:
            time.sleep(1000)  # culprit
        dist.broadcast(x, src=0)
        dist.all_reduce(x)
    """)
    verdict = job.diagnose()
    assert verdict.blames == ("rank-absent", {2: job.line()})
    assert verdict.cause["waiting_ranks"] == [0, 1]


@pytest.mark.long
def test_differing_roots_are_a_mismatch(ranks):
    job = ranks("ready(); dist.broadcast(x, src=1 - rank)  # culprit", 2)
    verdict = job.diagnose()
    assert verdict.blames == ("collective-mismatch", {0: job.line(), 1: job.line()})
    assert "same `src`" in verdict.cause["help"][0]


@pytest.mark.long
def test_a_skipped_step_is_a_mismatch_and_not_uneven_work(ranks):
    job = ranks("""
        model = DDP(torch.nn.Linear(4, 1))
        for step in range(5):
            loss = model(x).sum()
            step or ready()
            if rank == 1 and step == 3:
                continue
            loss.backward()
        dist.barrier()  # culprit
    """)
    assert job.diagnose().blames == ("collective-mismatch", {1: job.line()})


@pytest.mark.long
def test_blames_the_rank_with_an_extra_batch_behind_several_buckets(ranks):
    job = ranks("""
        layers = [torch.nn.Linear(400, 400) for _ in range(4)]
        model = DDP(torch.nn.Sequential(*layers), bucket_cap_mb=0.5)
        def train(batches):
            for batch in batches:
                model(batch).sum().backward()  # culprit
        train(torch.ones(1, 400))
        ready()
        train(torch.ones(5 + (rank == 0), 400))
        dist.barrier()
    """)
    assert job.diagnose().blames == ("uneven-work", {0: job.line()})


@pytest.mark.long
def test_evaluating_the_ddp_wrapper_on_one_rank(ranks):
    job = ranks("""
        model = DDP(torch.nn.BatchNorm1d(4))
        def evaluate():
            for batch in torch.ones(3, 2, 4):
                model(batch)  # culprit
        ready()
        if rank == 0:
            evaluate()
        dist.barrier()
    """)
    verdict = job.diagnose()
    assert verdict.blames == ("collective-mismatch", {0: job.line()})
    assert "model.module" in verdict.cause["help"][0]


@pytest.mark.long
def test_a_cycle_through_subgroups_spares_the_bystander(ranks):
    job = ranks(
        """
        groups = [dist.new_group(pair) for pair in ([0, 1], [1, 2], [0, 2])]
        ready()
        if rank < 3:
            dist.all_reduce(x, group=groups[rank])  # culprit
        dist.barrier()
        """,
        4,
    )
    verdict = job.diagnose()
    assert verdict.blames == ("collective-cycle", dict.fromkeys(range(3), job.line()))
    assert verdict.cause["waiting_ranks"] == [3]


@pytest.mark.long
def test_follows_a_pipeline_and_a_subgroup_to_the_stuck_rank(ranks):
    job = ranks(
        """
        import threading
        pair = dist.new_group([2, 3])
        model = DDP(torch.nn.Linear(4, 1), process_group=pair) if rank >= 2 else None
        ready()
        if rank < 2:
            dist.recv(x, src=rank + 1)
        if rank == 3:
            threading.Event().wait()  # culprit
        model(x).sum().backward()
        """,
        4,
    )
    verdict = job.diagnose()
    assert verdict.blames == ("rank-absent", {3: job.line()})
    assert verdict.cause["waiting_ranks"] == [0, 1, 2]


@pytest.mark.extended
def test_handles_of_receives_that_nobody_sends_to(ranks):
    job = ranks("ready(); dist.irecv(x, src=1 - rank).wait()  # culprit", 2)
    assert job.diagnose().blames == ("collective-cycle", {0: job.line(), 1: job.line()})


def test_follows_a_rank_into_its_dataloader_worker(ranks):
    job = ranks("""
        class Data(torch.utils.data.Dataset):
            def __len__(self):
                return 100
            def __getitem__(self, index):
                if rank == 2 and index == 5:
                    time.sleep(1000)  # culprit
                return x
        for step, batch in enumerate(torch.utils.data.DataLoader(Data(), num_workers=2, multiprocessing_context="fork")):
            if step == 4:
                ready()
            dist.all_reduce(x)
    """)  # noqa: E501
    verdict = job.diagnose()
    assert verdict.blames == ("rank-absent", {2: job.line()})
    workers = {p["pid"] for p in job.saved_processes() if p["role"] == "worker"}
    assert verdict.cause["culprits"][0]["pid"] in workers


@pytest.mark.long
def test_a_rank_whose_child_keeps_its_sockets_open_has_still_exited(ranks):
    job = ranks("""
        dist.barrier()
        ready()
        if rank == 1:
            if os.fork():
                os._exit(3)
            time.sleep(1000)
        dist.all_reduce(x)
    """)
    assert job.diagnose().blames == ("rank-exited", {1: None})


def test_a_rank_stopped_in_mid_training_stays_stopped(ranks):
    job = ranks("""
        ready()
        while True:
            dist.all_reduce(x)
            dist.broadcast(x, src=0)
    """)
    victim = job.processes()[2]
    os.kill(victim.pid, signal.SIGSTOP)
    wait_until(lambda: victim.status() == "stopped", "the stop")
    cause = job.diagnose().cause
    assert (cause["code"], [c["pid"] for c in cause["culprits"]]) == (
        "process-stopped",
        [victim.pid],
    )
    assert victim.status() == "stopped"


@pytest.mark.long
def test_a_rank_that_never_joins_holds_up_the_start(ranks):
    job = ranks(
        """
        ready()
        if os.environ["RANK"] == "1":
            time.sleep(1000)  # culprit
        dist.init_process_group("gloo")
        """,
        prelude="",
    )
    assert job.diagnose().blames[1] == {1: job.line()}


@needs_root
@needs("unshare", "nsenter", "ip", "nft")
def test_a_cut_link_blames_no_rank(ranks):
    isolated = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    job = ranks("ready()\nwhile True:\n    dist.all_reduce(x)", prefix=isolated)
    rules = "table inet t { chain c { type filter hook input priority 0; policy drop; }; }"
    subprocess.run(["nsenter", "-n", "-t", str(job.pid), "nft", rules], check=True)
    verdict = job.diagnose()
    assert verdict.blames == ("collective-stalled", {})
    assert verdict.cause["waiting_ranks"] == [0, 1, 2]
    assert "127.0.0.1 goes unacknowledged" in str(verdict.cause["evidence"])


@pytest.mark.extended
@needs("cc")
def test_ranks_that_spin_in_a_cuda_sync_are_victims(ranks, c_library):
    cuda = c_library("void cudaStreamSynchronize(void) { for (;;); }")
    job = ranks(f"""
        import ctypes
        item = ctypes.CDLL("{cuda}").cudaStreamSynchronize
        ready()
        if rank == 1:
            time.sleep(1000)  # culprit
        dist.all_reduce(x, async_op=True)
        if rank == 0:
            item()
        item()
    """)
    verdict = job.diagnose()
    assert verdict.blames == ("rank-absent", {1: job.line()})
    assert verdict.cause["waiting_ranks"] == [0, 2]


@pytest.mark.long
def test_a_rank_that_awaits_a_task_is_not_called_a_server(ranks):
    job = ranks("""
        import asyncio
        dist.barrier()
        ready()
        if rank == 1:
            asyncio.run(asyncio.Event().wait())  # culprit
        dist.all_reduce(x)
    """)
    verdict = job.diagnose()
    assert verdict.blames == ("rank-absent", {1: job.line()})
    assert "waiting for requests" not in verdict.cause["summary"]


@pytest.mark.long
def test_torchs_wait_is_not_mpis_where_mpi4py_is_imported(ranks):
    pytest.importorskip("mpi4py")
    program = """
        import mpi4py
        mpi4py.rc.initialize = False
        from mpi4py import MPI
        dist.barrier()
        ready()
        if rank == 1:
            dist.broadcast(x, 0)  # culprit
        dist.all_reduce(x)
    """
    job = ranks(program, 3)
    assert job.diagnose().blames == ("collective-mismatch", {1: job.line()})
