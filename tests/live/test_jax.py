"""Real JAX processes on the CPU, which meet through gloo."""

import pytest
from harness import JOBS, PYTHON, READY, Verdict, free_port, hangscope, wait_until, watchdog

PRELUDE = """\
import jax, numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec
me, count, port = map(int, sys.argv[1:4])
def join():
    global x, total
    if jax.__version__.startswith("0.4."):
        jax.config.update("jax_cpu_collectives_implementation", "gloo")
    jax.distributed.initialize(f"127.0.0.1:{port}", count, me)
    mesh = Mesh(np.array(jax.devices()), "d")
    spread = NamedSharding(mesh, PartitionSpec("d"))
    x = jax.make_array_from_callback((count,), spread, lambda _: np.ones(1, np.float32))
    total = jax.jit(jax.numpy.sum, out_shardings=NamedSharding(mesh, PartitionSpec()))
    float(total(x))
    return jax._src.distributed.global_state.client
"""


@pytest.fixture
def processes(new_job):
    def start(program, count=3, *, prefix=()):
        job = new_job().write(program, READY + PRELUDE)
        command = [*prefix, PYTHON, JOBS / "jax_processes.py", job.script, count, free_port()]
        return job.start(command, {"JAX_PLATFORMS": "cpu"}).wait_ready(count, 180)

    return start


def settled(job, status="hang"):
    """A process says that it is ready before it compiles the call in which it is to wait."""
    verdicts = []

    def is_settled():
        verdicts.append(job.diagnose())
        return verdicts[-1].status == status or len(verdicts) == 4

    wait_until(is_settled, "a verdict")
    assert verdicts[-1].status == status, verdicts[-1]
    return verdicts[-1]


@pytest.mark.long
def test_a_process_that_was_never_started(processes):
    verdict = settled(processes("count += 1; ready(); join()", 2))
    assert verdict.blames == ("rendezvous-incomplete", {2: None})
    assert "jax.distributed.initialize" in verdict.cause["summary"]
    assert "num_processes" in verdict.cause["help"][0]


@pytest.mark.long
def test_a_process_with_another_coordinator(processes):
    verdict = settled(processes("port += me == 2; ready(); join()"))
    assert [culprit["rank"] for culprit in verdict.cause["culprits"]] == [2]
    assert verdict.cause["code"] == "rendezvous-incomplete"
    assert "coordinator_address" in verdict.cause["help"][0]


@pytest.mark.long
def test_a_process_that_has_not_reached_initialize_is_found_without_its_id(processes):
    job = processes("""
        ready()
        if me == 1:
            time.sleep(600)  # culprit
        join()
    """)
    assert settled(job).blames == ("rendezvous-incomplete", {1: job.line()})


def test_processes_in_different_multihost_calls(processes):
    job = processes("""
        join(); ready()
        if me == 1:
            multihost_utils.broadcast_one_to_all(np.ones(3))  # culprit
        multihost_utils.process_allgather(np.ones(3))
    """)
    verdict = settled(job)
    assert verdict.blames == ("collective-mismatch", {1: job.line()})
    assert verdict.cause["waiting_ranks"] == [0, 2]


@pytest.mark.extended
def test_a_global_array_that_only_process_0_fetches_while_the_rest_shut_down(processes):
    job = processes("""
        join(); ready()
        if jax.process_index() == 0:
            print(float(total(x)))  # culprit
    """)
    verdict = settled(job)
    assert verdict.blames == ("collective-mismatch", {0: job.line()})
    assert "global array" in verdict.cause["help"][0]
    assert not any(
        t.get("native") for p in job.saved_processes() if "rank" in p for t in p["threads"]
    )


@pytest.mark.long
def test_a_jitted_call_with_no_frame_of_jax_is_a_victim(processes):
    job = processes("""
        join(); ready()
        for step in range(9):
            if me == 1 and step == 5:
                import threading; threading.Event().wait()  # culprit
            total(x).block_until_ready()
    """)
    verdict = settled(job)
    assert verdict.blames == ("rank-absent", {1: job.line()})
    assert verdict.cause["waiting_ranks"] == [0, 2]


@pytest.mark.long
def test_one_process_runs_out_of_batches_and_waits_at_the_shutdown_barrier(processes):
    job = processes("""
        join(); ready()
        if __name__ == "__main__":
            for step in range(5 if me == 2 else 8):
                loss = float(total(x))
    """)
    verdict = settled(job)
    assert verdict.blames[0] == "uneven-work" and list(verdict.blames[1]) == [2]
    assert "shutdown barrier" in " ".join(verdict.cause["evidence"])


def test_barriers_with_different_names_on_one_line(processes):
    job = processes("""
        client = join(); ready()
        client.wait_at_barrier(f"save-{7 + (me == 0)}", 600_000)  # culprit
    """)
    verdict = settled(job)
    assert verdict.blames == ("collective-mismatch", {0: job.line()})
    assert verdict.cause["summary"] == "rank 0 is in barrier save-8, ranks 1-2 in barrier save-7"


@pytest.mark.long
def test_a_barrier_for_some_processes_does_not_wait_for_the_rest(processes):
    job = processes("""
        client = join(); ready()
        if me == 0:
            client.wait_at_barrier("pair", 600_000, process_ids=[0, 2])
        elif me == 2:
            time.sleep(600)  # culprit
        time.sleep(600)
    """)
    assert settled(job).blames == ("rank-absent", {2: job.line()})


@pytest.mark.long
def test_an_orbax_save_on_process_0_alone(processes):
    pytest.importorskip("orbax")
    job = processes("""
        join()
        if me == 0:
            import orbax.checkpoint as ocp
        ready()
        if me == 0:
            ocp.StandardCheckpointer().save(os.path.abspath("saved"), {"x": x})  # culprit
        float(total(x))
    """)
    verdict = settled(job)
    assert verdict.blames == ("collective-mismatch", {0: job.line()})
    assert "call Orbax on every process" in verdict.cause["help"][0]


@pytest.mark.long
def test_an_orbax_save_waits_for_the_process_that_is_still_writing(processes):
    pytest.importorskip("orbax")
    job = processes(
        """
        join()
        import orbax.checkpoint as ocp
        def write_on():
            ready()
            while me == 1:
                with open("extra", "wb") as file:
                    file.write(bytes(1 << 16))
                time.sleep(0.01)
        saver = ocp.AsyncCheckpointer(ocp.StandardCheckpointHandler())
        start = saver._async_manager.start_async_commit
        class Slow:
            result = lambda *_, **__: write_on()
        saver._async_manager.start_async_commit = lambda folder, commit_futures, **rest: start(
            folder, commit_futures=[*commit_futures, Slow()], **rest
        )
        saver.save(os.path.abspath("saved"), {"x": x})
        if me == 0:
            saver.wait_until_finished()
        float(total(x))
        """,
        count=2,
    )
    verdict = settled(job, "slow")
    assert (verdict.blames[0], list(verdict.blames[1])) == ("slow-rank", [1])


@pytest.mark.long
def test_the_demo():
    verdict = Verdict(hangscope("demo", "jax-fetch", "--json"))
    assert (verdict.blames[0], list(verdict.blames[1])) == ("collective-mismatch", [0])
    assert "global array" in verdict.cause["help"][0]


@pytest.mark.long
def test_compiling_is_slow(processes):
    job = processes(
        """
        join()
        def layers(v):
            for _ in range(400):
                v = jax.numpy.sin(v @ v.T)[::-1]
            return v
        if me == 1:
            lowered = jax.jit(layers).lower(np.ones((8, 8), np.float32))
        ready()
        for attempt in range(10**6 * me):  # a new option each time, or it would be cached
            lowered.compile({"xla_dump_max_hlo_modules": attempt})
        multihost_utils.sync_global_devices("compiled")
        """,
        count=2,
    )
    verdict = settled(job, "slow")
    assert (verdict.exit_code, verdict.blames[0], list(verdict.blames[1])) == (0, "slow-rank", [1])
    assert "compiling" in verdict.cause["summary"]


@pytest.mark.extended
def test_a_training_loop_is_healthy(processes):
    job = processes(
        """
        join(); ready()
        for step in range(10**9):
            loss = float(total(x))
        """,
        count=2,
    )
    verdict = job.diagnose()
    assert (verdict.status, verdict.findings) == ("healthy", [])


@pytest.mark.extended
def test_the_watchdog_ends_a_job_whose_failed_process_waits_at_the_shutdown_barrier(processes):
    job = processes(
        """
        join(); ready()
        if me == 1:
            raise ValueError("a bad batch")
        float(total(x))
        """,
        prefix=watchdog("--timeout", "10", "--on-stall", "kill", "--grace", "1"),
    )
    assert job.exit_code() == 124
    verdict = Verdict(hangscope("analyze", job.out, "--json"))
    assert (verdict.blames[0], list(verdict.blames[1])) == ("rank-exited", [1])
    assert "ValueError: a bad batch" in verdict.cause["evidence"]
    assert job.processes() == []
