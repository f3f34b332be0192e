"""Waits for a file system, or for a person."""

from __future__ import annotations

import re

from hangscope.analyzers import context, idling
from hangscope.analyzers.cause import Cause
from hangscope.analyzers.graph import WaitGraph
from hangscope.analyzers.motion import Motion
from hangscope.analyzers.thread import ThreadNode

_PIPE_WAIT = re.compile(r"pipe_(read|write|wait)")
_MOUNT_WAIT = re.compile(r"fuse|request_wait_answer|nfs|rpc_|lustre|ptlrpc|ceph|cifs|smb|gpfs")


def explain_filesystem(thread: ThreadNode, graph: WaitGraph) -> Cause | None:
    if (syscall := thread.record.syscall) is None or thread.motion is not Motion.BLOCKED:
        return None
    files = [
        descriptor.target for descriptor in thread.record.descriptors if descriptor.kind == "file"
    ]
    path, kernel = syscall.path or next(iter(files), None), syscall.kernel_function or ""
    if path is None or (path.startswith("/dev/") and not path.startswith("/dev/shm")):
        return None
    if syscall.awaits_fifo_partner or _PIPE_WAIT.search(kernel):
        what, advice = (
            f"the FIFO {path}",
            "start the program at its other end, or use a regular file",
        )
    elif _MOUNT_WAIT.search(kernel) or thread.samples[-1].state == "D":
        what, advice = path, "check that file system's server or daemon; `dmesg` may say more"
    else:
        return None
    return Cause(
        "filesystem-wait",
        "likely" if syscall.awaits_fifo_partner else "possible",
        [thread],
        lambda culprits, _: f"{culprits.is_} blocked in {syscall.name} of {what}",
        evidence=[f"the kernel holds it in {kernel}"] * bool(kernel),
        help=[advice],
    )


def explain_terminal(thread: ThreadNode, graph: WaitGraph) -> Cause | None:
    is_awaited = context.waiting_meeting(thread, graph)[0] is not None
    if not idling.is_reading_input(thread) or not (is_awaited or idling.is_at_prompt(thread)):
        return None
    if thread.process.has_attended_terminal and not is_awaited:
        return None
    is_debugger = idling.is_in_debugger(thread)
    what = "stopped at a breakpoint" if is_debugger else "waiting for input"
    source = next(descriptor.target for descriptor in thread.record.descriptors)
    advice = (
        "answer it in advance, with an option or a variable, and start the job with `</dev/null`"
    )
    return Cause(
        "terminal-wait",
        "likely",
        [thread],
        lambda culprits, _: f"{culprits.is_} {what}",
        evidence=[f"it reads from {source}"],
        help=["remove the breakpoint, or set PYTHONBREAKPOINT=0" if is_debugger else advice],
    )
