"""Real jobs that look much like hung ones, and are not."""

import pytest
from harness import JOINED, PYTHON, READY, meeting_point, wait_until

from hangscope.capturing.local import capture_job
from hangscope.verdict import diagnose

ADVANCING = {
    "always in one collective": "while True: dist.all_reduce(x)",
    "always in one transfer": "while True: dist.send(x, 1) if rank == 0 else dist.recv(x, 0)",
    "a listener thread": """
        import threading
        side = dist.new_group([0, 1])
        threading.Thread(target=dist.recv, args=(x.clone(), 1 - rank, side)).start()
        while True:
            dist.all_reduce(x)
            time.sleep(0.05)
    """,
    "an idle model server": """
        import http.server
        if rank == 0:
            http.server.HTTPServer(("127.0.0.1", 0), None).serve_forever()
        dist.broadcast_object_list([None], src=0)
    """,
}
SLOW = {
    "computing": "while True: torch.ones(200, 200) @ torch.ones(200, 200)",
    "a short sleep": "time.sleep(25)",
    "a thread": "from threading import Thread; t = Thread(target=work); t.start(); t.join()",
    "a future": "import concurrent.futures as f; f.ThreadPoolExecutor().submit(work).result()",
    "a subprocess": "import subprocess; subprocess.run('cat /dev/zero >/dev/null; :', shell=True)",
}


@pytest.mark.quick_variants("always in one collective")
@pytest.mark.parametrize("name", ADVANCING)
def test_is_healthy(ranks, name):
    job = ranks(ADVANCING[name], 2, prelude=JOINED + "ready()\n")
    verdict = job.diagnose()
    assert (verdict.status, verdict.findings, verdict.exit_code) == ("healthy", [], 0), verdict


@pytest.mark.extended
def test_a_straggler_is_slow(ranks):
    job = ranks(
        "while True: time.sleep(0.4 * rank); dist.barrier()", 2, prelude=JOINED + "ready()\n"
    )
    verdict = job.diagnose()
    assert (verdict.status, verdict.cause["code"], verdict.exit_code) == ("slow", "slow-rank", 0)
    assert [culprit["rank"] for culprit in verdict.cause["culprits"]] == [1]


@pytest.mark.long
@pytest.mark.parametrize("name", SLOW)
def test_a_rank_at_work_is_slow(ranks, name):
    job = ranks(
        f"""
        def work():
            for shard in range(10**9):
                with open("checkpoint", "wb") as file:
                    file.write(bytes(1 << 16))
                time.sleep(0.01)
        ready()
        if rank == 0:
            {SLOW[name]}
        dist.barrier()
        """,
        2,
    )
    verdict = job.diagnose()
    assert (verdict.status, verdict.exit_code) == ("slow", 0), verdict
    assert (verdict.blames[0], list(verdict.blames[1])) == ("slow-rank", [0])


@pytest.mark.long
def test_a_rank_that_polls_for_a_slow_ranks_file_is_not_blamed(ranks):
    job = ranks("""
        ready()
        if rank == 0:
            sum(i * i for i in range(10**12))
        while rank == 1 and not os.path.exists("prepared"):
            time.sleep(0.1)
        dist.barrier()
    """)
    verdict = job.diagnose()
    assert (verdict.status, list(verdict.blames[1])) == ("slow", [0])


SERVERS = {
    "socket": "import socket; socket.create_server(('127.0.0.1', 0)).accept()",
    "asyncio": """
        import asyncio
        async def serve():
            await (await asyncio.start_server(print, "127.0.0.1")).serve_forever()
        asyncio.run(serve())
    """,
    "behind a queue": """
        import http.server, queue, threading
        server = http.server.HTTPServer(("127.0.0.1", 0), None)
        threading.Thread(target=server.serve_forever).start()
        queue.Queue().get()
    """,
}


@pytest.mark.quick_variants("socket")
@pytest.mark.parametrize("name", SERVERS)
def test_an_idle_server_is_healthy_and_is_not_paused(new_job, name):
    job = new_job().write(SERVERS[name], READY + "ready()\n").start([PYTHON, "train.py"])
    verdict = job.wait_ready(1).diagnose()
    assert (verdict.status, verdict.findings) == ("healthy", []), verdict
    assert not any("native" in t for p in job.saved_processes() for t in p["threads"])


@pytest.mark.extended
def test_a_wait_that_no_rule_knows_is_not_called_healthy(script):
    verdict = script("import threading; ready(); threading.Event().wait()").diagnose()
    assert (verdict.status, verdict.exit_code) == ("inconclusive", 3)
    assert verdict.blames == ("no-progress", {None: 2})


@pytest.mark.extended
def test_a_rank_that_rank_0_started_is_known_while_it_still_imports(script):
    # As Lightning starts them: with no RANK, and rank 0 as the parent.
    job = script(
        """
        import subprocess
        if "LOCAL_RANK" in os.environ:
            ready()
            sum(i for i in range(10**12))
        import torch.distributed as dist
        os.environ.update(NODE_RANK="0", LOCAL_RANK="0", WORLD_SIZE="2")
        subprocess.Popen([sys.executable, "train.py"], env={**os.environ, "LOCAL_RANK": "1"})
        ready()
        dist.init_process_group("gloo", rank=0, world_size=2)
        """,
        ready=2,
        env=meeting_point(),
    )
    verdict = job.diagnose()
    assert (verdict.status, list(verdict.blames[1])) == ("slow", [1]), verdict


@pytest.mark.extended
def test_a_rank_that_starts_during_the_capture_did_not_stay_away(new_job):
    job = new_job().write("""
        import subprocess, threading
        if os.environ["RANK"] == "1":
            sum(i for i in range(10**12))
        def start_the_other():
            open("go").close()
            subprocess.run([sys.executable, "train.py"], env={**os.environ, "RANK": "1"})
        import torch.distributed as dist
        os.mkfifo("go")
        threading.Thread(target=start_the_other).start()
        ready()
        dist.init_process_group("gloo")
    """)
    job.start([PYTHON, "train.py"], {**meeting_point(), "RANK": "0", "WORLD_SIZE": "2"})

    def progress(text):
        if text.startswith("sample 1 ") and len(job.processes()) == 1:
            open(job.folder / "go", "w").close()
            wait_until(lambda: len(job.processes()) == 2, "the other rank")

    diagnosis = diagnose(capture_job([job.wait_ready(1).pid], native=False, progress=progress))
    assert (diagnosis.status, str(diagnosis.root_cause.ranks)) == ("slow", "1")
