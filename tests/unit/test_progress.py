"""Only progress that a thread was seen to make itself makes a job healthy."""

import pytest
from built import at, call, capture, rank, thread

from hangscope.model.capture import Frame, Process
from hangscope.verdict import diagnose

LIBRARY = "/venv/lib/python3.11/site-packages/transformers/trainer.py"


def status_of(*threads):
    return diagnose(capture([Process("n0", 1, threads=list(threads))])).status


def test_using_a_core_is_no_progress():
    assert status_of(thread(1, [at(1)], busy=True)) == "inconclusive"
    assert status_of(thread(1, [at(1)], busy=True, moving=True)) == "healthy"


@pytest.mark.parametrize(("has_changed", "status"), [(False, "inconclusive"), (True, "healthy")])
def test_a_changing_stack_is_progress_only_with_a_change_of_state(has_changed, status):
    main = thread(1, [at(1), Frame(LIBRARY, 1, "train")], busy=True)
    main.stacks.append([at(1), Frame(LIBRARY, 2, "train")])
    for index, sample in enumerate(main.samples):
        sample.stack, sample.counts = index % 2, index * has_changed
    assert status_of(main) == status


def test_a_variable_that_changed_while_a_thread_slept_is_not_its_progress():
    main = thread(1, [at(1)])
    for index, sample in enumerate(main.samples):
        sample.variables = sample.counts = index
    assert status_of(main) == "inconclusive"


def beside_busy_native_threads(name, *frames, wakes=False, **how):
    ranks = [rank(number, 3, at(1), *frames, **how) for number in range(3)]
    for process in ranks:
        process.threads.append(thread(7, [], busy=True, moving=wakes))
        process.threads[-1].name = name
    return diagnose(capture(ranks)).status


@pytest.mark.parametrize("wakes", [False, True])
def test_a_spinning_proxy_is_no_transfer_for_ranks_that_wait_for_their_gpus(wakes):
    """They use a communicator of their own, so torch knows only of a gloo group."""
    waiting = {"busy": True, "native": ["cudaDeviceSynchronize"]}
    assert beside_busy_native_threads("python", wakes=wakes, **waiting) != "healthy"


@pytest.mark.parametrize(
    ("name", "wakes", "is_healthy"),
    [("gloo_tcp_loop", True, True), ("python", True, True), ("python", False, False)],
)
def test_only_gloos_own_threads_show_a_transfer(name, wakes, is_healthy):
    status = beside_busy_native_threads(name, call("all_reduce"), wakes=wakes, issued=3)
    assert (status == "healthy") is is_healthy
