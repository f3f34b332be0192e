"""How long a job has stalled, which the kernel knows from before the capture."""

import os
import signal
import time

import pytest
from harness import watchdog

from hangscope.model import bundle

pytestmark = pytest.mark.skipif(
    not os.path.exists("/proc/self/sched"), reason="needs the scheduler's statistics"
)
SLACK = 1.0  # between saying that it is ready and beginning to wait
# The thread's wait is one of which nothing is known.
UNEXPLAINED = """
    import ctypes, threading
    done = threading.Event()
    def fetch():
        ctypes.CDLL(None).sleep(10**6)  # culprit
        done.set()
    threading.Thread(target=fetch).start()
    ready(); done.wait()
"""
IDLE_SERVER = """
    import socket, threading
    listener = socket.create_server(("127.0.0.1", 0))  # as native code might have one
    stop = threading.Event()
    threading.Thread(target=lambda: (time.sleep(10**6), stop.set())).start()
    ready(); stop.wait()
"""


def stalled_since(job, began):
    """Attach, check that the stall's length is a true lower bound, and return the verdict."""
    at_least = time.monotonic() - began
    verdict = job.diagnose()
    assert at_least - SLACK <= verdict.json["stalled_for"] <= time.monotonic() - began + SLACK
    return verdict


def test_a_stall_is_as_old_as_the_kernel_says_and_a_pause_does_not_reset_it(script):
    job, began = script(UNEXPLAINED), time.monotonic()
    time.sleep(3)
    for _ in range(2):
        verdict = stalled_since(job, began)
        assert all(thread["native"] for thread in job.saved_processes()[0]["threads"])
    assert verdict.status == "inconclusive"
    assert all(", for " in row for row in verdict.cause["evidence"][:2])


def test_a_thread_that_has_run_since_the_pause_has_a_new_age(script):
    job = script("""
        import signal, threading
        turn = threading.Semaphore(0)
        signal.signal(signal.SIGUSR1, lambda *_: turn.release())
        while True:
            ready(); turn.acquire()
    """)
    job.diagnose()
    began = time.monotonic()
    os.kill(job.pid, signal.SIGUSR1)
    stalled_since(job.wait_ready(2), began)


def test_a_job_that_advances_has_not_stalled(script):
    job = script("ready()\nfor step in range(10**9): time.sleep(0.01)")
    assert job.diagnose().json["stalled_for"] is None


@pytest.mark.extended
def test_the_flight_recorder_dates_a_stall_whose_culprit_polls(ranks):
    job = ranks("""
        dist.barrier(); ready()
        while rank == 1:
            time.sleep(0.05)
        dist.barrier()
    """)
    began = time.monotonic()
    time.sleep(5)
    assert stalled_since(job, began).status == "hang"


@pytest.mark.long
def test_two_minutes_make_a_hang_of_an_unexplained_wait_but_not_of_an_idle_server(script):
    stuck, began = script(UNEXPLAINED), time.monotonic()
    server, napper = script(IDLE_SERVER), script("ready(); time.sleep(900)")
    time.sleep(121)
    verdict = stalled_since(stuck, began)
    assert (verdict.exit_code, verdict.blames) == (1, ("no-progress", {None: stuck.line()}))
    assert "--duration" not in str(verdict)
    (saved,) = bundle.load(next(stuck.out.iterdir())).processes
    assert len(saved.main_thread.samples) == 4  # the fewest
    assert (server.diagnose().status, napper.diagnose().status) == ("inconclusive", "healthy")


def test_under_the_watchdog_a_report_gives_the_exception_that_ended_a_thread(script):
    job = script(
        """
        import queue, threading
        results = queue.Queue()
        def load():
            results.put({}["train"])  # raises
        loader = threading.Thread(target=load, name="loader")
        loader.start(); ready()
        results.get(); loader.join()
        """,
        prefix=watchdog("--timeout", 3),
    )
    job.wait_for(f"thread loader died of KeyError: 'train', at train.py:{job.line('raises')}")
    assert "Exception in thread loader:\nTraceback" in job.output
    assert "_hangscope_agent" not in job.output
