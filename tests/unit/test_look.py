"""What plug-ins' readers are shown of a process."""

from unittest.mock import Mock

from hangscope.model.capture import Frame, Sample, Thread
from hangscope.patterns import FramePattern
from hangscope.plugins.sample import ProcessSample


def test_a_stack_cut_short_at_a_generator_is_still_within_its_caller():
    whole = [Frame("/lib/runner.py", 1, "run"), Frame("/job/train.py", 2, "<genexpr>")]

    def is_within(last):
        samples = [Sample(0, "R", 0, 0, stack=0), Sample(1, "R", 1, 0, stack=1)]
        look = Mock(threads={1: Thread(1, "main", samples, [whole, last])}, stacks=[])
        return bool(ProcessSample.threads_in(look, FramePattern("runner.py", "run")))

    assert is_within(whole[1:])
    assert not is_within([Frame("/job/train.py", 9, "at_exit")])
