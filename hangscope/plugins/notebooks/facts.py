"""What is known of IPython, as data."""

from hangscope.patterns import FramePattern

RUNNING = FramePattern("IPython/core/interactiveshell.py", "run_code")
