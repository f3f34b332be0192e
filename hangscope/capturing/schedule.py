"""When to sample."""

FEWEST_SAMPLES = 4
_INTERVAL = 0.5


def interval(watched: float) -> float:
    """Until the next sample. A long watch need not make a large bundle."""
    return max(_INTERVAL, watched / 10)
