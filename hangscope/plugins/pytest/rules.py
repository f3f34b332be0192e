"""This plug-in's rules."""

from hangscope.analyzers.job import Job
from hangscope.analyzers.node import Wait
from hangscope.analyzers.rules import Clue, Rule, Rules
from hangscope.analyzers.thread import ThreadNode
from hangscope.patterns import FramePattern
from hangscope.plugins.pytest.facts import RUNNING

_CONTROLLER = FramePattern("xdist/dsession.py", "loop_once")
_BETWEEN_TESTS = FramePattern("xdist/remote.py", "get")


def running_tests(job: Job) -> list[ThreadNode]:
    return [thread for thread in job.titled if thread.stack.has(RUNNING)]


def controller_wait(thread: ThreadNode) -> Wait | None:
    if not thread.is_in(_CONTROLLER) or not (tests := running_tests(thread.job)):
        return None
    return Wait(tests, "its workers' tests", is_demanding=False)


RULES = Rules(
    waits=[Rule(Clue.LIBRARY, controller_wait)],
    pending_work=[running_tests],
    serves=[lambda thread: thread.is_in(_BETWEEN_TESTS)],
)
