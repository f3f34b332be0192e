"""A process with thousands of threads costs each of them the same, and gets the same answer."""

import sys

import pytest
from built import at, capture, thread

from hangscope.analyzers import crowds
from hangscope.model.capture import Frame, Handoff, Hold, Lock, Process
from hangscope.verdict import diagnose

JOIN = Frame("/usr/lib/python3.11/threading.py", 9, "join")


def waiter(tid, **waits):
    made = thread(tid, [at(5, "work")])
    made.name, made.is_request = f"Thread-{tid}", True
    for name, value in waits.items():
        setattr(made, name, value)
    return made


SHAPES = {
    "one queue": lambda tid: waiter(tid, handoff=Handoff("queue item", "0x1")),
    "own events": lambda tid: waiter(tid, handoff=Handoff("event", hex(tid)), serves=[hex(tid)]),
    "one lock": lambda tid: waiter(tid, lock=Lock("0x1", "Lock")),
    "unknown waits": waiter,
}


def server(shape, size):
    """Its main thread holds a lock, and joins the last of a crowd."""
    main = thread(1, [at(2), Frame(JOIN.file, JOIN.line, JOIN.function, {"tid": str(size + 1)})])
    main.holds = [Hold("0x1", 0, 1)]
    threads = [main, *map(SHAPES[shape], range(2, size + 2))]
    return capture([Process("n0", 1, threads=threads, listening=["127.0.0.1:80"])])


def calls_for(whole):
    """Counted, where a time would depend on the machine."""
    count = 0

    def note(*_):
        nonlocal count
        count += 1

    sys.setprofile(note)
    try:
        diagnose(whole)
    finally:
        sys.setprofile(None)
    return count


@pytest.mark.parametrize("shape", SHAPES)
def test_ten_times_the_threads_are_at_most_twelve_times_the_work(shape):
    assert calls_for(server(shape, 1000)) < 12 * calls_for(server(shape, 100))


@pytest.mark.parametrize("shape", SHAPES)
def test_a_few_of_a_kind_give_the_answer_of_all(shape, monkeypatch):
    by_few = diagnose(server(shape, 100))
    monkeypatch.setattr(crowds, "_CROWDED", 1000)
    assert diagnose(server(shape, 100)) == by_few
