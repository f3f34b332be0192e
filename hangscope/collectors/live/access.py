"""Explaining why a process cannot be read, and how to get permission."""

from __future__ import annotations

import os

from hangscope.model.capture import Gap
from hangscope.system import procfs

_CAP_SYS_PTRACE = 19
_SUDO = 'run `sudo "$(command -v hangscope)" attach {pid}`, or start the job with `hangscope run`'
_CONTAINER = "start the container with `--cap-add SYS_PTRACE`, or attach from the host"


def ptrace_scope() -> int:
    return int(procfs.read("/proc/sys/kernel/yama/ptrace_scope").strip() or 0)


def can_trace_anything() -> bool:
    capabilities = int(procfs.fields("/proc/self/status").get("CapEff", "0"), 16)
    return bool(capabilities >> _CAP_SYS_PTRACE & 1)


def general_restriction(pid: int | str) -> Gap | None:
    """Return the ptrace limit, if any, that keeps this user from reading their own processes."""
    scope = ptrace_scope()
    if scope == 3:
        problem = "ptrace is switched off (kernel.yama.ptrace_scope = 3)"
        return Gap(problem, "set a lower value in /etc/sysctl.d and reboot")
    if scope == 0 or can_trace_anything():
        return None
    limit = "child processes" if scope == 1 else "administrators"
    return Gap(
        f"ptrace is limited to {limit} (kernel.yama.ptrace_scope = {scope})",
        _CONTAINER if os.geteuid() == 0 else _SUDO.format(pid=pid),
    )


def denial(pid: int, given_pid: int) -> Gap:
    """The gap for a process whose memory may not be read."""
    remedy = _CONTAINER if os.geteuid() == 0 else _SUDO.format(pid=given_pid)
    owner = procfs.fields(f"/proc/{pid}/status").get("Uid", "").split()[:1]
    if owner and owner[0] != str(os.getuid()):
        return Gap(f"permission denied: it belongs to another user (uid {owner[0]})", remedy)
    if restriction := general_restriction(given_pid):
        return Gap(f"permission denied: {restriction.problem}", restriction.remedy)
    return Gap("permission denied: ptrace is not allowed on it", remedy)
