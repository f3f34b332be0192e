"""When to sample."""

FEWEST_SAMPLES = 4
_INTERVAL = 0.5


def interval(watched: float) -> float:
    """Return the seconds until the next sample. They grow, to keep a long watch's bundle small."""
    return max(_INTERVAL, watched / 10)
