"""What is known of pytest, as data."""

from hangscope.patterns import FramePattern

RUNNING = FramePattern("_pytest/runner.py", "call_and_report")
