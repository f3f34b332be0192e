"""A process that cannot run: it is stopped, or it is gone."""

from __future__ import annotations

from hangscope.analyzers import wording
from hangscope.analyzers.graph import Meeting, MissingRank, WaitGraph
from hangscope.analyzers.label import Label
from hangscope.analyzers.thread import GONE, HALTED, ThreadNode
from hangscope.analyzers.wording import Suspect
from hangscope.plugins.collectives.rendezvous import never_came
from hangscope.shell import advised


def explain_stop(suspect: Suspect, graph: WaitGraph) -> Label | None:
    if not isinstance(suspect, ThreadNode) or suspect.process.state not in HALTED:
        return None
    process = suspect.process
    state, remedy = {
        "stopped": (
            "stopped by a signal",
            f"resume it with {advised('kill', '-CONT', process.pid)}",
        ),
        "traced": ("held by a debugger", f"continue or detach the debugger, pid {process.tracer}"),
        "frozen": ("frozen by its cgroup", "thaw it: `docker unpause`, or `scontrol resume`"),
    }[process.state]
    return Label(
        "process-stopped",
        lambda culprits, _: f"{culprits.is_} {state}",
        help=[remedy],
    )


def explain_exit(suspect: Suspect, graph: WaitGraph) -> Label | None:
    if not (waiters := graph.waiters.get(suspect)):
        return None
    has_left = (
        suspect.has_exited if isinstance(suspect, MissingRank) else suspect.process.state in GONE
    )
    start = waiters[0]
    if has_left and isinstance(start, Meeting) and start.call.operation == "init_process_group":
        label = never_came(start)
        process = suspect.process if isinstance(suspect, ThreadNode) else None
        if process and process.exception:
            error = f"{process.exception}: {process.exception_message}".removesuffix(": ")
            label.evidence.append(f"it has exited after {error}")
            label.help = [f"fix that {process.exception}: the hang follows from it"]
        else:
            label.evidence.append("it has exited; see the end of its log")
        return label
    if isinstance(suspect, MissingRank):
        if not suspect.has_exited:
            return None
        how = "it was started on this host, and has no process now"
    elif suspect.process.state in GONE and suspect.process.role == "rank":
        how = f"pid {suspect.process.pid} {wording.ended(suspect.process.exit_status)}"
        if last := suspect.job.default_group(suspect.process).collectives[-1:]:
            how += f"; its last collective was {last[0].name} #{last[0].number} (default group)"
    else:
        return None
    why = "see the end of its log for why it left; `dmesg` shows an out-of-memory kill"
    if isinstance(suspect, ThreadNode) and _left_by_itself(suspect):
        why = "look for fewer batches on it, or an early `break`, `return` or `sys.exit()`"
    return Label(
        "rank-exited",
        lambda culprits, waiting: (
            f"{culprits.has} exited, and {waiting.waits} for " + culprits.verb("it", "them")
        ),
        evidence=[how],
        fault="code" if isinstance(suspect, ThreadNode) and _left_by_itself(suspect) else None,
        help=[why, "a rank may only return or exit once all ranks have made their last collective"],
    )


def _left_by_itself(thread: ThreadNode) -> bool:
    process = thread.process
    if process.exit_status is not None or thread.is_recorded:
        return process.exit_status == 0
    # The agent hands in this record at a normal exit, and a killed rank leaves none.
    return not process.threads and any(group.operations for group in process.groups)
