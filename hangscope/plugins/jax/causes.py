"""JAX processes that wait in different places, and one that is still compiling."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace

from hangscope.analyzers import alignment, control_flow, motion, wording
from hangscope.analyzers.call import DEVICE, Call
from hangscope.analyzers.cause import Cause
from hangscope.analyzers.context import waiting_meeting
from hangscope.analyzers.graph import Cycle, Meeting, WaitGraph
from hangscope.analyzers.thread import ThreadNode
from hangscope.model.diagnosis import Confidence, Location
from hangscope.plugins.collectives.mismatch import Side, explain_mismatch, first_of, uneven_work
from hangscope.plugins.jax import calls as jax_calls
from hangscope.plugins.jax.calls import BARRIER, COMPUTATION, KEY, SHUTDOWN, START, JaxCall

_SAME_STEPS = (
    "give every process the same number of steps: pad or drop the last batches, or agree on "
    "the end with multihost_utils.process_allgather"
)


def _kind(call: Call) -> str:
    return call.kind if isinstance(call, JaxCall) else ""


def _sides(meetings: Sequence[Meeting]) -> list[Side]:
    """The largest first. A barrier has a name, and computations only their places in the code."""
    sides: dict[Hashable, Side] = defaultdict(dict)
    for meeting in meetings:
        for thread, call in meeting.calls.items():
            sides[call.label, call.operation == DEVICE and alignment.path(thread)][thread] = call
    return sorted(sides.values(), key=len, reverse=True)


def _is_between_processes(thread: ThreadNode, call: Call) -> bool:
    """On a GPU or TPU, a wait for a computation may be for a long one of this process alone."""
    return call.label != COMPUTATION or jax_calls.runs_on_cpu(thread.process)


def _is_own(meeting: Meeting) -> bool:
    return isinstance(meeting.call, JaxCall) and meeting.call.has_own_rules


def explain_cycle(cycle: Cycle, graph: WaitGraph) -> Cause | None:
    meetings = cycle.meetings
    # Those who wait for a process outside the cycle are spread over several places by that.
    if not meetings or not all(map(_is_own, meetings)) or cycle.is_local or cycle.exits:
        return None
    calls = {thread: call for meeting in meetings for thread, call in meeting.calls.items()}
    confidence: Confidence = "confirmed" if cycle.is_certain else "likely"
    if any(thread.is_recorded for thread in calls):  # dumps may be of different moments
        confidence = "likely"
    if not all(_is_between_processes(*pair) for pair in calls.items()):
        confidence = "possible"
    # A background thread, as Orbax's, waits for its counterpart, not for the main thread.
    if any(not thread.is_main for thread in calls):
        if saving := list(filter(_is_saving, cycle.threads)):
            return _saving([thread.job.main(thread.process) for thread in saving])
        confidence = "possible"
    sides = _sides(meetings)
    return _disagreement(sides, confidence) if len(sides) > 1 else _stalled(meetings)


def explain_full_meeting(meeting: Meeting, graph: WaitGraph) -> Cause | None:
    if not _is_own(meeting):
        return None
    meetings = [meeting]
    if not meeting.first.job.ranks:  # stack dumps that do not say whose they are
        meetings = graph.meetings
        if meeting is not meetings[0] or sum(len(other.calls) for other in meetings) < 2:
            return None
    sides = _sides(meetings)
    if len(meetings) == 1 and not any(_have_parted(sides[0], other) for other in sides[1:]):
        return _stalled(meetings)
    is_sure = all(_is_between_processes(*pair) for side in sides for pair in side.items())
    return replace(_disagreement(sides, "likely" if is_sure else "possible"), roots=meetings)


def _have_parted(first: Side, second: Side) -> bool:
    """Python runs ahead of its device, so different lines alone show no disagreement."""
    (ours, our_call), (theirs, their_call) = first_of(first), first_of(second)
    labels = {our_call.label, their_call.label}
    if len(labels) == 1 and control_flow.belong_together(ours, theirs):
        return False
    return (len(labels) > 1 and COMPUTATION not in labels) or any(
        control_flow.own_condition(*pair) or control_flow.loop_left(*pair)
        for pair in ((ours, theirs), (theirs, ours))
    )


def _disagreement(sides: Sequence[Side], confidence: Confidence) -> Cause:
    cause = explain_mismatch(sides, confidence)
    if cause.code == "uneven-work":
        return replace(cause, help=[_SAME_STEPS])
    done = [thread for side in sides for thread, call in side.items() if _kind(call) == SHUTDOWN]
    rest = [thread for side in sides for thread, call in side.items() if _kind(call) != SHUTDOWN]
    if done and rest and len(sides) == 2:
        culprits = [suspect for suspect in cause.culprits if isinstance(suspect, ThreadNode)]
        if not _condition(rest[0], done[0]) and (loop := rest[0].innermost_loop):
            place = Location(loop[0].file, loop[1].start, loop[0].function)
            cause = uneven_work(culprits, rest, done, place, confidence)
            return replace(cause, evidence=[*cause.evidence, _finished(done)], help=[_SAME_STEPS])
        cause.evidence.append(_finished(done))
    return replace(cause, help=[_advice(sides[-1], sides[0])])


def _condition(thread: ThreadNode, other: ThreadNode) -> Location | None:
    """The `if` that parts two processes. An exit handler's stack does not show which it took."""
    if other.user_frames:
        return control_flow.own_condition(thread, other)
    blocks = ((frame, block) for frame in thread.user_frames for block in thread.blocks(frame))
    return next((Location(f.file, b.header, f.function) for f, b in blocks if b.tests_rank), None)


def _finished(done: Sequence[ThreadNode]) -> str:
    who = wording.subject(done)
    return f"{who.has} finished, and {who.verb('waits', 'wait')} at JAX's shutdown barrier"


def _advice(odd: Side, usual: Side) -> str:
    pairs = [(*first_of(odd), first_of(usual)[0]), (*first_of(usual), first_of(odd)[0])]
    for thread, call, other in pairs:
        if _kind(call) == SHUTDOWN or not (condition := _condition(thread, other)):
            continue
        if jax_calls.is_in_orbax(thread):
            return (
                f"call Orbax on every process, outside the `if` at {condition}; it picks who writes"
            )
        if call.label in (COMPUTATION, "process_allgather"):
            return (
                "every process must compute or gather a global array: do that before the `if` "
                f"at {condition}, and only print or save inside it"
            )
        return f"all processes must take the `if` at {condition} alike, or the call must leave it"
    if all(_kind(call) == BARRIER for _, call, _ in pairs):
        return "give the barrier the same name on every process, and reach barriers in one order"
    if any(_kind(call) == KEY for _, call, _ in pairs):
        return "some process must set that key before it goes on to wait for the others"
    return "every process must run the same computations and barriers, in the same order"


def _stalled(meetings: Sequence[Meeting]) -> Cause:
    calls = [call for meeting in meetings for call in meeting.calls.values()]
    labels = {call.label for call in calls}
    place = labels.pop() if len(labels) == 1 else COMPUTATION
    evidence, advice = [], "check that every process can reach the coordinator, process 0"
    if _kind(calls[0]) == KEY:
        advice = "some process must set that key, and all of them wait for it"
    elif _kind(calls[0]) == START:
        advice = "check each host's devices and driver, and that each can reach the coordinator"
    elif calls[0].operation == DEVICE:
        evidence.append("JAX queues computations, so these lines only show where Python waits")
        advice = "check that all processes run the same program on the same shapes, then the links"
    return Cause(
        "collective-stalled",
        "possible",
        [],
        lambda _, waiting: f"{waiting} have all reached {place}, and it does not complete",
        evidence=evidence,
        help=[advice],
        roots=meetings,
    )


def _is_saving(thread: ThreadNode) -> bool:
    threads = thread.job.threads(thread.process)
    is_writing = any(motion.moves_data(other.samples) for other in threads)
    return is_writing or any(o.motion.is_work and jax_calls.is_in_orbax(o) for o in threads)


def _saving(mains: Sequence[ThreadNode]) -> Cause:
    return Cause(
        "slow-rank",
        "possible",
        list(dict.fromkeys(mains)),
        lambda culprits, waiting: (
            f"{waiting.waits} for {culprits}, still writing in the background"
        ),
        help=["let it finish; if it may outlast the barrier's timeout, raise that"],
        status="slow",
    )


def explain_raised(thread: ThreadNode, graph: WaitGraph) -> Cause | None:
    """An exception does not end a JAX process: its exit handler waits for all the others."""
    if not jax_calls.has_raised_before_shutdown(thread):
        return None
    process = thread.process
    return Cause(
        "rank-exited",
        "confirmed",
        [thread],
        lambda culprits, _: (
            f"{culprits} raised {process.exception}, and {culprits.verb('waits', 'wait')} "
            "at the shutdown barrier"
        ),
        evidence=[": ".join(filter(None, [process.exception, process.exception_message]))],
        help=["fix that error; its traceback is in that process's log"],
        fault="code",
    )


def explain_compiling(thread: ThreadNode, graph: WaitGraph) -> Cause | None:
    """The waiting may end at one of the compiler's threads, for which its caller stands."""
    main = thread.job.main(thread.process)
    if not (compiler := next(filter(jax_calls.is_compiling, (thread, main)), None)):
        return None
    is_awaited = waiting_meeting(compiler, graph)[0] is not None
    # A healthy job compiles small programs now and then.
    if not is_awaited and (compiler.has_moved or compiler.issued_collectives):
        return None
    return Cause(
        "slow-rank",
        "likely",
        [compiler],
        lambda culprits, waiting: (
            f"{waiting.waits} for {culprits}, which {culprits.verb('is', 'are')} still compiling"
            if is_awaited
            else f"{culprits.is_} compiling"
        ),
        help=[
            "let it finish; JAX_LOG_COMPILES=1 shows what is compiled, and "
            "JAX_COMPILATION_CACHE_DIR keeps the result for the next run"
        ],
        status="slow",
    )
