"""When the age of a wait makes it a hang, and what is said of waits inside libraries."""

import ast

import pytest
from built import at, capture, thread

from hangscope.collectors.live.native import _short
from hangscope.collectors.outline import Outline
from hangscope.model.capture import Frame, NativeFrame, Process
from hangscope.report.text_report import render
from hangscope.verdict import diagnose, needs_more_samples

SOURCE = "def main():\n    store.fetch()\n    prefetch()\n"
PACKAGE = "/venv/lib/python3.11/site-packages/shelf"


def waiting(age, tid=100, line=2, **how):
    """A thread that last ran `age` seconds before its last sample, within a library."""
    inside = [Frame(f"{PACKAGE}/store.py", 9, "Store.fetch"), Frame(f"{PACKAGE}/io.py", 4, "pull")]
    own = thread(tid, [at(line), *inside], **how)
    own.native = [NativeFrame("shelf::wait", "_core.so"), NativeFrame("sem_wait", "libc.so.6")]
    own.ran_at = None if age is None else own.samples[-1].at - age
    return own


def program(*threads, **fields):
    packages = dict.fromkeys(["shelf", "_core.so"], "shelf-client 4.2")
    return capture([Process("n0", 100, threads=list(threads), packages=packages, **fields)], SOURCE)


@pytest.mark.parametrize(
    ("job", "status"),
    [
        (program(waiting(121)), "hang"),
        (program(waiting(119)), "inconclusive"),
        (program(waiting(None)), "inconclusive"),
        (program(waiting(3600, wakes_in=600)), "inconclusive"),
        (program(waiting(3600, wakes_in=86400)), "hang"),
        (program(waiting(3600), waiting(3000, 101, 3)), "hang"),
        (program(waiting(3600), waiting(30, 101, 3)), "inconclusive"),
        (program(waiting(3600), waiting(3000, 101, 3, wakes_in=900)), "inconclusive"),
        (program(waiting(3600), is_connected=True), "inconclusive"),
        (program(waiting(3600), handles_alarm=True), "inconclusive"),
    ],
)
def test_an_old_wait_is_a_hang_unless_something_may_yet_end_it(job, status):
    assert diagnose(job).status == status
    assert needs_more_samples(job, 1.5) == (status != "hang")


def test_the_general_finding_leads_from_the_users_line_to_the_native_wait():
    helper = thread(101, [Frame(f"{PACKAGE}/io.py", 30, "Sender.run")])
    helper.name = "sender"
    diagnosis = diagnose(program(waiting(7200), helper))
    text = " ".join(" ".join(row.plain for row in render(diagnosis, 120)).split())
    assert diagnosis.stalled_for == 7200
    assert "blocked in Store.fetch, for 2 h train.py:2" in text
    calls = "Store.fetch > pull (shelf/io.py:4) > shelf::wait > sem_wait"
    assert f"is in shelf-client 4.2: {calls}, with no timeout" in text
    assert "thread sender of pid 100 blocked in Sender.run" in text
    assert "time: no progress for at least 2 h" in text


def test_a_row_that_does_not_fit_goes_on_below_and_loses_no_word():
    stuck = waiting(7200)
    stuck.stacks[0][1].function = "AuthenticatedStoreClient.fetch_everything"
    rows = [row.plain for row in render(diagnose(program(stuck)), 60)]
    first = next(index for index, row in enumerate(rows) if row.startswith("  pid 100"))
    words = "".join(rows[first : first + 3]).replace("train.py:2", "").replace(" ", "")
    assert words.startswith("pid100blockedinAuthenticatedStoreClient.fetch_everything,for2h")


@pytest.mark.parametrize(
    ("symbol", "name"),
    [
        ("__pyx_pw_4h5py_8_objects_9FastRLock_9__enter__", "h5py._objects.FastRLock.__enter__"),
        ("__pyx_tp_dealloc_4h5py_8_objects_ObjectID", "h5py._objects.ObjectID.__dealloc__"),
        ("__pyx_f_3pkg__take.part.0", "pkg._take"),
        ("pool::Latch::wait::h1fbba943e9de2d81", "pool::Latch::wait"),
    ],
)
def test_native_names_are_those_of_the_source(symbol, name):
    assert _short(symbol) == name


POLLING = b"""
class Engine:
    def stop(self):
        self.is_running = False
    def start(self):
        self.is_running = True
    def drain(self, deadline):
        while self.is_running and self.api_key and self.jobs["open"]:
            if time.monotonic() > deadline:
                raise TimeoutError
            time.sleep(1)
    def add(self, job):
        for part in job:
            self.jobs["open"].append(part)
"""


def test_a_polling_loop_gives_its_flags_and_their_writers_but_no_secret():
    poll = Outline(POLLING).poll_at(Frame("engine.py", 11, "drain"))
    writers = {ast.unparse(s.expression): [w.function for w in s.writes] for s in poll.flags}
    assert writers == {"self.is_running": ["stop", "start"], "self.jobs['open']": ["add"]}
    assert poll.has_deadline


def test_indentation_tells_which_lines_are_in_a_while():
    outline = Outline(POLLING)
    assert [line for line in range(2, 15) if outline.is_in_while(line)] == [8, 9, 10, 11]


def test_a_library_that_sleeps_and_tries_again_is_not_said_to_have_a_fault():
    retrying = waiting(None, syscall="sleep", wakes_in=0.3)
    for index, sample in enumerate(retrying.samples):
        sample.switches += 3 * index
    (advice, _) = diagnose(program(retrying)).help
    assert advice.startswith("it sleeps and tries again inside shelf-client 4.2; see if the call")
