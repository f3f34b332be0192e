"""Pure functions from a Capture to a Diagnosis."""

from hangscope.analyzers.sampling import needs_more_samples, worth_pausing
from hangscope.analyzers.verdict import diagnose

__all__ = ["diagnose", "needs_more_samples", "worth_pausing"]
