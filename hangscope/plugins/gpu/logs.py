"""What CUDA, NCCL and the driver say of a GPU, in a log or in a live process's exception."""

from __future__ import annotations

from hangscope.log_patterns import LogPattern

_XID = r"(?:(?P<host>[\w.-]+) kernel:.{0,30}?)?"
_XID += r"NVRM: Xid \((?:PCI:)?(?P<bus>[\da-fA-F:]+)[^)]*\): (?P<code>\d+)(?:, pid=(?P<pid>\d+))?"

PATTERNS = [
    LogPattern(
        "no such gpu",
        "invalid device ordinal",
        r"(?:StreamExecutor for CUDA:(?P<index>\d+).{0,120}?"
        r"|(?P<peer>NCCL WARN|Cuda failure).{0,40}?)?(?P<error>invalid device ordinal)",
    ),
    LogPattern(
        "no such gpu",
        "device_id cuda:",
        r"(?P<error>device_id cuda:(?P<index>\d+) is out of range)",
    ),
    LogPattern(
        "no cuda", "initialize backend 'cuda'", r"(?P<error>Unable to initialize backend 'cuda')"
    ),
    LogPattern(
        "shared gpu",
        "Duplicate GPU detected",
        r"Duplicate GPU detected : rank (?P<first>\d+) and rank (?P<second>\d+) both on CUDA",
    ),
    LogPattern("shared gpu", "Multiple Ranks are using the same GPU"),
    LogPattern("gpus per task", "--gpus-per-task", r"--gpus-per-task"),
    LogPattern("xid", "NVRM: Xid", _XID),
]
