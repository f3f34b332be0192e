"""The test that a thread runs."""

from hangscope.memory.reader import UNEXPECTED
from hangscope.plugins.plugin import Readers
from hangscope.plugins.pytest.facts import RUNNING
from hangscope.plugins.sample import ProcessSample


def note_tests(sample: ProcessSample) -> None:
    for thread in sample.threads_in(RUNNING):
        thread.title = (
            sample.python.environment().get("PYTEST_CURRENT_TEST", "").rpartition(" (")[0]
        )


READERS = Readers(threads=[note_tests], ignored_errors=UNEXPECTED)
