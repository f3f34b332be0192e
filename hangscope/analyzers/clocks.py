"""The times in a log, which often lack their year, or their day."""

from __future__ import annotations

from msgspec.structs import replace

from hangscope.analyzers.job import Job
from hangscope.model.capture import LogEvent

_DAY = 86400
_MONTH_STARTS = (0, 31, 59, 90, 120, 151, 181, 212, 243, 273, 304, 334)
ROUTINE = ("last", "advance", "issued", "finished", "trouble", "resumed")


def seconds_between(earlier: LogEvent, later: LogEvent) -> int | None:
    clocks = [event.fields.get("clock", "") for event in (earlier, later)]
    if not all(clocks):
        return None
    has_days = all(" " in clock for clock in clocks)
    first, last = (_seconds(clock, has_days) for clock in clocks)
    if has_days:
        return last - first
    return (last - first + _DAY // 4) % _DAY - _DAY // 4  # a little before is not most of a day on


def _seconds(clock: str, has_day: bool) -> int:
    date, _, time = clock.rpartition(" ")
    hours, minutes, seconds = map(int, time.split(":"))
    days = _MONTH_STARTS[(int(date[:2]) - 1) % 12] + int(date[3:]) if has_day else 0
    return days * _DAY + hours * 3600 + minutes * 60 + seconds


def silence(job: Job) -> tuple[LogEvent, int] | None:
    """Return the job's last logged step, and the seconds from it to the first complaint."""
    later = [event for _, event in job.log if event.kind not in ROUTINE and "clock" in event.fields]
    for step in job.events("advance")[-1:] if later else ():
        first = min(later, key=lambda event: (event.file != step.file, event.line))
        if (seconds := seconds_between(step, first)) is not None and seconds >= 0:
            return step, seconds
    return None


def is_long_silent(job: Job) -> bool:
    """Whether the log was silent for ten minutes, and for ten times its last step's length."""
    steps = job.events("advance")[-2:]
    pace = seconds_between(*steps) if len(steps) == 2 else None
    if (found := silence(job)) is None:
        return False
    step, seconds = found
    until = replace(step, fields={"clock": step.fields.get("worked_until", "")})
    return seconds - (seconds_between(step, until) or 0) >= max(600, 10 * (pace or 0))
