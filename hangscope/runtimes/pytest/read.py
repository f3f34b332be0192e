"""The test that a thread runs."""

from hangscope.runtimes.look import Look
from hangscope.runtimes.pytest.facts import RUNNING


def note_tests(look: Look) -> None:
    for thread in look.threads_in(RUNNING):
        thread.title = look.python.environment().get("PYTEST_CURRENT_TEST", "").rpartition(" (")[0]
