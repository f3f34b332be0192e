"""Jobs on other Pythons than hangscope's own."""

import pytest
from harness import interpreter


@pytest.mark.quick_variants("9")
@pytest.mark.parametrize("minor", range(9, 16))
def test_reads_threads_globals_and_attributes(script, minor):
    if (python := interpreter(minor)) is None:
        pytest.skip(f"needs Python 3.{minor}")
    job = script(
        """
        import threading
        os.environ["NCCL_DEBUG"] = "set later"
        def load():
            time.sleep(9000)  # sleeps
        for epoch in [41]:
            loader = threading.Thread(target=load, name="loader")
            loader.start()
            ready()
            loader.join()
        """,
        python=python,
    )
    assert job.diagnose().gaps == ""
    (process,) = job.saved_processes()
    main, loader = process["threads"]
    assert process["environment"]["NCCL_DEBUG"] == "set later"
    assert main["stacks"][-1][0]["locals"] == {"epoch": "41"}
    assert main["stacks"][-1][1]["locals"] == {"tid": str(loader["tid"])}
    assert (loader["name"], loader["stacks"][-1][-1]["line"]) == ("loader", job.line("sleeps"))
    assert loader["syscall"]["name"] == "sleep"
    assert 8900 < loader["syscall"]["wakes_in"] <= 9000
    assert any("sem_" in symbol or "futex" in symbol for symbol, *_ in main["native"])


@pytest.mark.quick_variants("13")
@pytest.mark.parametrize("minor", range(9, 16))
def test_reads_who_holds_each_kind_of_lock(script, minor):
    if (python := interpreter(minor)) is None:
        pytest.skip(f"needs Python 3.{minor}")
    job = script(
        """
        import multiprocessing, threading
        def main():
            kinds = [threading.Lock, threading.RLock, threading.Condition, threading.Semaphore]
            locks = [kind() for kind in (*kinds, multiprocessing.get_context("fork").Lock)]
            met = threading.Barrier(len(locks))
            def work(index):
                for _ in range(1):
                    with open(os.devnull), locks[index - 1]:  # taken
                        met.wait()
                        with locks[index]:  # culprit
                            pass
            for index in range(1, len(locks)):
                threading.Thread(target=work, args=(index,)).start()
            ready()
            work(0)
        main()
        """,
        python=python,
    )
    cause = job.diagnose().cause
    assert (cause["code"], cause["confidence"]) == ("lock-deadlock", "confirmed")
    assert [culprit["line"] for culprit in cause["culprits"]] == [job.line()] * 5
    assert f"holds `locks[index]`, taken at train.py:{job.line('taken')}" in str(cause["evidence"])


@pytest.mark.quick_variants("11-3000")
@pytest.mark.parametrize(("minor", "depth"), [(9, 5000), (11, 3000), (11, 5000), (13, 5000)])
def test_finds_a_deadlock_at_the_end_of_a_deep_stack(script, minor, depth):
    if (python := interpreter(minor)) is None:
        pytest.skip(f"needs Python 3.{minor}")
    job = script(
        f"""
        import threading
        sys.setrecursionlimit(10**6)
        def descend(levels, lock=threading.Lock()):
            if levels:
                return descend(levels - 1)
            with lock:
                ready()
                lock.acquire()  # culprit
        descend({depth})
        """,
        python=python,
    )
    verdict = job.diagnose()
    assert verdict.blames == ("lock-deadlock", {None: job.line()})
    assert ("over 4096 frames deep" in verdict.gaps) == (depth > 4096)


def test_says_what_cannot_be_read_on_a_free_threaded_build(script):
    if (python := interpreter(14, "t")) is None:
        pytest.skip("needs a free-threaded Python 3.14")
    job = script("ready(); time.sleep(1000)", python=python)
    assert "cannot be read on a free-threaded Python" in job.diagnose().gaps


@pytest.mark.extended
def test_a_deadlock_is_found_among_more_threads_than_are_read(script):
    job = script("""
        import queue, threading
        work, gate = queue.Queue(), threading.Lock()
        for _ in range(600):
            threading.Thread(target=lambda: work.get(), daemon=True).start()
        ready()
        with gate:
            with gate:
                pass
    """)
    verdict = job.diagnose()
    assert (verdict.status, verdict.cause["code"]) == ("hang", "lock-deadlock")
    assert "was read in only 512 of them" in verdict.gaps


@pytest.mark.quick_variants("12")
@pytest.mark.parametrize("minor", [9, 12, 14])
def test_reads_attributes_in_slots_past_a_large_variable(script, minor):
    if (python := interpreter(minor)) is None:
        pytest.skip(f"needs Python 3.{minor}")
    job = script(
        """
        import threading
        class Base:
            __slots__ = ("unset", "writer")
        class Sink(Base):
            def flush(self, rows, columns):
                self.done.wait()
        sink = Sink()
        sink.done, sink.writer = threading.Event(), threading.Thread(name="writer")
        sink.writer.start()
        sink.writer.join()
        ready()
        sink.flush(*([[[n]] for n in range(100)] for _ in range(2)))
        """,
        python=python,
    )
    job.diagnose()
    (process,) = job.saved_processes()
    (worker,) = process["threads"][0]["facts"]["workers"]
    assert worker == {"name": "writer", "reference": "Sink.writer", "has_ended": True}
