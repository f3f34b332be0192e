"""A rank that the others wait for, and that is neither stopped nor gone: slow, or stuck."""

from __future__ import annotations

from hangscope.analyzers import control_flow, idling, motion, wording
from hangscope.analyzers.activity import activity_of
from hangscope.analyzers.calls import current_call
from hangscope.analyzers.cause import LET_IT_FINISH, Cause
from hangscope.analyzers.context import waiting_meeting
from hangscope.analyzers.graph import Meeting, WaitGraph
from hangscope.analyzers.motion import Motion
from hangscope.analyzers.thread import ThreadNode
from hangscope.analyzers.wording import Suspect
from hangscope.model.capture import SHORT_WAIT
from hangscope.model.diagnosis import Confidence
from hangscope.plugins.collectives.meetings import hands_out_requests
from hangscope.plugins.collectives.mismatch import uneven_work
from hangscope.plugins.collectives.rendezvous import never_came


def explain_absence(suspect: Suspect, graph: WaitGraph) -> Cause | None:
    meeting, is_certain = waiting_meeting(suspect, graph)
    if meeting is None or meeting.first.job.is_post_mortem:
        return None
    if not isinstance(suspect, ThreadNode) and meeting.call.operation == "init_process_group":
        return never_came(suspect, meeting, "possible")
    if not isinstance(suspect, ThreadNode) or _is_unreadable(suspect):
        return _unseen(suspect, meeting, graph)
    waiter = meeting.first
    if suspect.spins_in_wait and suspect.motion is not Motion.ADVANCING:
        return _computing(suspect)
    if suspect.motion.is_work or _wakes_soon(suspect, waiter):
        return _with_its_loop(_slow(suspect, is_certain), suspect, waiter)
    if suspect.motion is Motion.POLLING and (call := current_call(suspect)) and call.number is None:
        return None  # it woke in a collective, and without a count may be in the next or the same
    if hands_out_requests(suspect, meeting):
        return None
    if is_certain and suspect.is_main and (loop := control_flow.loop_left(waiter, suspect)):
        return uneven_work([suspect], list(meeting.calls), [suspect], loop, "likely")
    return _absent(suspect, meeting, is_certain)


def _is_unreadable(thread: ThreadNode) -> bool:
    if thread.motion is Motion.UNKNOWN or thread.is_recorded or thread.may_hide_a_call:
        return True
    # Without a stack it may be one more victim, even if it uses CPU: NCCL's victims spin.
    is_rank = wording.is_whole_rank(thread) and thread.process.is_python
    return is_rank and not thread.frames and thread.motion is not Motion.ADVANCING


def _unseen(suspect: Suspect, meeting: Meeting, graph: WaitGraph) -> Cause | None:
    """Among several that were not seen most are victims, so only a lone one is a suspect."""
    if len(graph.targets(meeting)) > 1:
        return None
    advice = "close the gap below, and attach again"
    if isinstance(suspect, ThreadNode) and not (
        suspect.is_recorded or suspect.frames or suspect.process.gaps
    ):
        advice = "attach again: it ran no Python code, as when a process starts or ends"
    return Cause(
        "rank-absent",
        "possible",
        [suspect],
        lambda culprits, waiting: f"{waiting.waits} for {culprits}, which could not be seen",
        evidence=["it may be stuck, slow, or in the same operation"],
        help=[advice],
        status="inconclusive",
    )


def _is_polling(thread: ThreadNode, waiter: ThreadNode) -> bool:
    """In a `while` loop of its own, as opposed to the training loop that all ranks are in."""
    if thread.innermost_loop is None or thread.innermost_loop[1].kind != "while":
        return False
    owner, loop = thread.innermost_loop
    return not any(f.file == owner.file and f.line in loop for f in waiter.user_frames)


def _wakes_soon(thread: ThreadNode, waiter: ThreadNode) -> bool:
    is_own_wait = idling.is_sleeping(thread) or (
        thread.motion is Motion.BLOCKED and not thread.record.lock
    )
    return thread.is_due and is_own_wait and (thread.ends_soon or not _is_polling(thread, waiter))


def _slow(thread: ThreadNode, is_certain: bool) -> Cause:
    doing = activity_of(thread)
    evidence = []
    if thread.motion is Motion.SPINNING:
        evidence.append("it stays at one line, so samples cannot tell long work from a busy wait")
    elif not thread.motion.is_work:
        evidence.append(f"its wait ends within {wording.duration(thread.wakes_in or 0)}")
    return Cause(
        "slow-rank",
        "likely" if is_certain and thread.motion is not Motion.SPINNING else "possible",
        [thread],
        lambda culprits, waiting: (
            f"{waiting.waits} for {culprits}, which "
            f"{culprits.verb('is', 'are')} {'still ' * thread.motion.is_work}{doing}"
        ),
        evidence=evidence,
        help=[LET_IT_FINISH],
        status="slow",
    )


def _computing(thread: ThreadNode) -> Cause:
    return Cause(
        "slow-rank",
        "possible",
        [thread],
        lambda who, waiting: f"{waiting.waits} for {who}, whose GPU is still computing",
        evidence=["it has no unfinished collective, though one in a CUDA graph would not show"],
        help=[LET_IT_FINISH],
        status="slow",
    )


def _with_its_loop(slow: Cause, thread: ThreadNode, waiter: ThreadNode) -> Cause:
    """Work in a loop is worth waiting for only if the loop can end."""
    loop = thread.loop
    if loop is None or loop.is_bounded or not (loop.retries or _is_polling(thread, waiter)):
        return slow
    if thread.process is not waiter.job.ranks.get(thread.rank or 0) and loop.endless:
        return slow  # a worker's own loop, which hands out results as it goes
    if not (thread.is_main or loop.retries):
        return slow
    where = f"the loop at line {loop.start}"
    slow.confidence = "possible"
    slow.evidence.append(f"it stayed within {where}, and nothing shows that this can end")
    slow.help = [f"check that what {where} tests can change; if it cannot, this is a hang"]
    slow.status = "inconclusive" if thread.may_be_livelocked else "slow"
    return slow


def _absent(thread: ThreadNode, meeting: Meeting, is_certain: bool) -> Cause:
    call, doing, left = meeting.call, activity_of(thread), thread.wakes_in
    evidence = []
    loop = thread.innermost_loop[1] if thread.innermost_loop else None
    is_endless = bool(loop and loop.endless and _is_polling(thread, meeting.first))
    if loop and is_endless:
        evidence.append(f"the `while True` at line {loop.start} has no way out")
    elif left is not None and left > SHORT_WAIT:
        evidence.append(f"its wait has up to {wording.duration(left)} to go")
    if thread.samples[-1].state == "D" and thread.record.syscall:
        evidence.append(
            f"it is in D state, in the kernel's {thread.record.syscall.kernel_function}"
        )
    # A read or a poll may be answered at any moment; a long sleep or a bare lock will not be.
    waits_untimed = thread.syscall in ("futex", "pause") and left is None
    others_stir = any(
        motion.has_run(other.samples) for other in thread.siblings if other.frames and other.samples
    )
    is_stuck = is_endless or (left or 0) > SHORT_WAIT or (waits_untimed and not others_stir)
    confidence: Confidence = "likely" if is_certain and is_stuck else "possible"
    if call.is_rendezvous:
        cause = never_came(thread, meeting, confidence)
        cause.evidence += evidence
        return cause
    target = "the next collective" if call.label == "GPU sync" else call.label
    return Cause(
        "rank-absent",
        confidence,
        [thread],
        lambda culprits, waiting: f"{culprits.is_} {doing}, while {waiting.waits} in {call.label}",
        evidence=evidence,
        help=[f"find out why this line does not return; its rank must go on to {target}"],
        fault="code" if is_stuck and thread.syscall in ("sleep", "pause") else None,
    )
