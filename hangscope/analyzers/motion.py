"""Telling from a thread's samples whether it stood still, waited in a loop, or moved."""

from __future__ import annotations

from collections.abc import Sequence
from enum import Enum
from itertools import pairwise

from hangscope.model.capture import Block, Sample

_BUSY_SHARE = 0.1  # of one core
_LONGEST_POLL, _FEWEST_POLLS = 0.01, 10  # seconds on a core; and too few to judge by
_LONGEST_TURN = 1e-3  # seconds on a core, between two sleeps of a loop that polls
_LONGEST_TICK = 1e-4  # seconds on a core, for a thread that finds nothing to do
_WAKINGS_OF_A_PAUSE = 4
# Printed lines are small writes, and a polled flag file makes small reads. Data is neither.
_LEAST_WRITTEN, _LEAST_WRITE = 4096, 1024
_READING_BYTES_PER_SECOND = 1 << 15


class Motion(Enum):
    """How a thread moved. Whether that was progress, `ThreadNode.shows_progress` says."""

    UNKNOWN = "unknown"  # too few samples
    BLOCKED = "blocked"  # never ran
    POLLING = "polling"  # woke, and went back to waiting
    SPINNING = "spinning"  # used a core at one line: one long operation, or a busy wait
    ADVANCING = "advancing"  # changed its stack or its variables, or moved data

    @property
    def is_work(self) -> bool:
        return self in (Motion.SPINNING, Motion.ADVANCING)


def span(samples: Sequence[Sample]) -> float:
    return samples[-1].at - samples[0].at if samples else 0.0


def cpu_share(samples: Sequence[Sample]) -> float:
    seconds = span(samples)
    return (samples[-1].cpu_ns - samples[0].cpu_ns) / 1e9 / seconds if seconds > 0 else 0.0


def has_run(samples: Sequence[Sample]) -> bool:
    return not _has_slept(samples) or (not _has_counters(samples) and has_moved(samples))


def time_asleep(samples: Sequence[Sample]) -> float:
    """Return the seconds for which the latest samples show that it did not run."""
    first = len(samples) - 1
    while first > 0 and not has_run(samples[first - 1 : first + 1]):
        first -= 1
    return span(samples[first:])


def has_moved(samples: Sequence[Sample]) -> bool:
    return has_changed_stack(samples) or has_changed_variables(samples)


def has_changed_variables(samples: Sequence[Sample]) -> bool:
    """Return whether it changed one of the user's. While it slept, only another thread can have."""
    has_changed = len({s.variables for s in samples if s.stack is not None}) > 1
    return has_changed and not (_has_counters(samples) and _has_slept(samples))


def has_counted(samples: Sequence[Sample]) -> bool:
    """Return whether one of the user's integers is among the variables that it changed."""
    steps = pairwise(sample for sample in samples if sample.stack is not None)
    return has_changed_variables(samples) and any(
        then.counts != now.counts and then.variables != now.variables for then, now in steps
    )


def has_changed_library_state(samples: Sequence[Sample]) -> bool:
    """Return whether its library's variables changed as it worked, and not as it polled."""
    counts = {sample.counts for sample in samples if sample.stack is not None}
    return len(counts) > 1 and (has_changed_stack(samples) or is_busy(samples))


def has_changed_stack(samples: Sequence[Sample]) -> bool:
    return len({sample.stack for sample in samples if sample.stack is not None}) > 1


def _has_counters(samples: Sequence[Sample]) -> bool:
    return bool(samples[-1].cpu_ns or samples[-1].switches)  # they stay zero in some sandboxes


def _has_slept(samples: Sequence[Sample]) -> bool:
    first, last = samples[0], samples[-1]
    is_same = first.cpu_ns == last.cpu_ns and first.switches == last.switches
    return is_same and "R" not in [sample.state for sample in samples]


def keeps_waking(samples: Sequence[Sample]) -> bool:
    """Return whether it woke more often than a pause or signal would explain, and until the end."""
    steps = [after.switches - before.switches for before, after in pairwise(samples)]
    is_often = sum(map(bool, steps)) > 1 and (
        sum(steps) > _WAKINGS_OF_A_PAUSE or has_moved(samples)
    )
    return is_often and any(steps[len(steps) // 2 :])


def only_ticks(samples: Sequence[Sample]) -> bool:
    """Return whether it sleeps again and again, and does next to nothing in between."""
    wakings = samples[-1].switches - samples[0].switches
    seconds = (samples[-1].cpu_ns - samples[0].cpu_ns) / 1e9
    return wakings >= _FEWEST_POLLS and seconds < _LONGEST_TURN * wakings


def is_busy(samples: Sequence[Sample]) -> bool:
    if cpu_share(samples) >= _BUSY_SHARE:
        return True
    wakings = samples[-1].switches - samples[0].switches
    seconds = (samples[-1].cpu_ns - samples[0].cpu_ns) / 1e9
    # A library's timer thread may be caught awake in most of its few samples.
    is_native = all(sample.stack is None for sample in samples)
    if is_native and wakings >= _FEWEST_POLLS and seconds < _LONGEST_TICK * wakings:
        return False
    # On a crowded machine a busy thread gets little CPU, but is always ready to run.
    runnable = sum(sample.state == "R" for sample in samples)
    if runnable > len(samples) / 2:
        return True
    # Or it is caught asleep now and then, yet runs for longer at a time than any poll does.
    return runnable > 0 and seconds > _LONGEST_POLL * max(wakings, _FEWEST_POLLS)


def bytes_written(samples: Sequence[Sample]) -> int:
    """Return how much it wrote, or zero where that is no more than chatter."""
    if not samples:
        return 0
    written = samples[-1].written_bytes - samples[0].written_bytes
    writes = samples[-1].writes - samples[0].writes
    return written if written >= max(_LEAST_WRITTEN, _LEAST_WRITE * writes) else 0


def uses_network(samples: Sequence[Sample]) -> bool:
    return len({sample.socket_bytes for sample in samples if sample.socket_bytes}) > 1


def bytes_read(samples: Sequence[Sample]) -> int:
    read = samples[-1].read_bytes - samples[0].read_bytes if samples else 0
    return read if read > _READING_BYTES_PER_SECOND * span(samples) else 0


def moves_data(samples: Sequence[Sample]) -> bool:
    return bool(bytes_written(samples) or bytes_read(samples)) or uses_network(samples)


def without_running(samples: Sequence[Sample]) -> Motion:
    if span(samples) <= 0:
        return Motion.UNKNOWN
    # A dump taken without a pause can be wrong, but a thread that never ran cannot have moved.
    # Only the last dump comes after the last look at the counters.
    return Motion.ADVANCING if has_moved(samples[-2:]) else Motion.BLOCKED


def classify(samples: Sequence[Sample], *, loop: Block | None, communicates: bool) -> Motion:
    """Return the motion of a thread that has run.

    `loop` is the `while`, or the loop of retries, that it never left. `communicates` says that its
    process issued a collective.
    """
    if span(samples) <= 0:
        return Motion.UNKNOWN
    if communicates or moves_data(samples):
        return Motion.ADVANCING
    polls = loop is not None and not loop.is_bounded
    if is_busy(samples) and not (polls and loop and loop.pauses and only_ticks(samples)):
        is_paced = loop is not None and loop.is_bounded and loop.pauses and keeps_waking(samples)
        return Motion.ADVANCING if is_paced or has_moved(samples) else Motion.SPINNING
    # It ran, and one stack cannot show that it came back to the same place.
    if sum(sample.stack is not None for sample in samples) == 1 and samples[-1].stack is None:
        return Motion.UNKNOWN
    is_turning = has_moved(samples) or (loop is not None and keeps_waking(samples))
    return Motion.ADVANCING if is_turning and not polls else Motion.POLLING
