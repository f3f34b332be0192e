"""What JAX and libtpu say of a TPU, in a log or in a live process's exception."""

from __future__ import annotations

from hangscope.analyzers.liveness import Basis, State
from hangscope.analyzers.log_rules import LogRule
from hangscope.analyzers.obstacle import Weight
from hangscope.log_patterns import LogPattern

_TPU_TYPE = r"(?:TPU[-\s]?|ACCELERATOR_TYPE\W{1,3})(?P<type>v\d(?:e|p|litepod)?-\d{1,5})\b"

PATTERNS = [
    LogPattern(
        "tpu slow",
        "TPU backend initialization is taking",
        r"is taking more than (?P<seconds>\d+)",
    ),
    LogPattern(
        "tpu peer",
        "SliceBuilder",
        r"Failed to (?:establish|connect to) SliceBuilder.{0,30}? (?:to )?(?P<peer>[\w.-]+:\d+)",
    ),
    *(
        LogPattern("tpu type", needle, _TPU_TYPE)
        for needle in ("TPU v", "TPU-v", "ACCELERATOR_TYPE")
    ),
    LogPattern(
        "tpu held",
        "already in use",
        r"(?:The TPU|libtpu\.so)(?: is)? already in use by"
        r" (?:process with pid (?P<pid>\d+)|another process)",
    ),
    LogPattern(
        "tpu held",
        "Device or resource busy",
        r"open\((?P<device>/dev/(?:accel|vfio/)\d+)\): Device or resource busy",
    ),
    LogPattern("tpu lock", "libtpu multi-process lockfile", r"libtpu multi-process lockfile"),
]


_HANG = "Megascale detects a hang"
_WHO = (
    r"(?:bad TPUs are|Potential culprit workers): (?:[\w.-]+/\d+:)?"
    r"(?P<host>[\w.-]+(?:, [\w.-]+(?=[,\s]|$))*)"
)
_CAUSE = rf"{_HANG} that is likely caused by (?P<cause>[\w\s-]{{1,80}}?)(?= on the following|\.)"
DIGESTS = [
    LogPattern("megascale", _HANG),
    LogPattern("megascale cause", _HANG, rf"{_CAUSE}(?:.{{0,600}}?{_WHO})?", lines=1),
    LogPattern("megascale cause", _HANG, rf"{_CAUSE}.{{0,600}}?{_WHO}", lines=8),
    LogPattern(
        "megascale chips", _HANG, rf"(?=.{{0,70}}bad TPU){_CAUSE}.{{0,600}}?{_WHO}", lines=8
    ),
]
LOG_RULES = [
    LogRule(
        "megascale chips",
        Weight.TOLD,
        "device-stalled",
        State.STUCK,
        Basis.INFERRED,
        "Megascale blames {cause} on {host}",
        "restart the job without those hosts, and report them",
        "host",
        bad_hosts="host",
    ),
    LogRule(
        "megascale cause",
        Weight.HINTED,
        "collective-stalled",
        State.STUCK,
        Basis.INFERRED,
        "Megascale blames the hang on {cause}, at worker {host}",
        "see the rest of its digest, and the log of the workers that it names",
    ),
    LogRule(
        "megascale",
        Weight.SYMPTOM,
        "collective-stalled",
        State.STUCK,
        Basis.GUESSED,
        "Megascale found a hang, and could not tell its cause",
        "compare the workers' states in the rest of its digest",
    ),
]
