"""Actors that wait for each other, one that is never called, and work that cannot be placed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from hangscope.analyzers import context, idling, wording
from hangscope.analyzers.cause import Cause
from hangscope.analyzers.graph import Cycle, Meeting, MissingRank, WaitGraph
from hangscope.analyzers.liveness import Kind
from hangscope.analyzers.node import Node
from hangscope.analyzers.thread import ThreadNode
from hangscope.model.capture import Frame
from hangscope.model.diagnosis import Confidence
from hangscope.plugins.ray.facts import RAY_CALL, RAY_PROCESS, RAY_WAIT
from hangscope.plugins.ray.waits import callers_of, cluster_of, is_feasible


def explain_call_cycle(cycle: Cycle, graph: WaitGraph) -> Cause | None:
    threads = cycle.members
    if cycle.meetings or not cycle.is_closed or not all(t.record.fact(RAY_WAIT) for t in threads):
        return None
    if any(thread.ends_soon or idling.holds_up_its_loop(thread) for thread in threads):
        return None
    waits = [graph.waits[thread] for thread in threads]
    confidence: Confidence = "confirmed" if all(wait.is_exact for wait in waits) else "likely"
    what = (
        "waits for a call to its own actor" if len(threads) == 1 else "wait for each other's calls"
    )
    return Cause(
        "lock-deadlock",
        confidence,
        threads,
        lambda culprits, _: f"{culprits} {what}",
        evidence=["an actor begins no other call while as many wait as its max_concurrency allows"],
        help=[
            "pass the value, or its ObjectRef, as an argument; "
            "or make the actor async, or raise its max_concurrency"
        ],
        is_deadlock=True,
    )


def explain_uncalled_member(cycle: Cycle, graph: WaitGraph) -> Cause | None:
    if not (cycle.waiting_for(Kind.ORDER) and cycle.meetings):
        return None
    idle = [thread for thread in cycle.threads if graph.waits[thread].kind is Kind.ORDER]
    callers = [
        t for t in graph.targets(idle[0]) if isinstance(t, ThreadNode) and t in cycle.threads
    ]
    return _uncalled(callers, idle, cycle.meetings[0], idle)


def explain_uncalled_founder(absentee: MissingRank, graph: WaitGraph) -> Cause | None:
    """One that has not been told its rank is known by being of the members' class."""
    meeting = context.waiting_meeting(absentee, graph)[0]
    if (
        meeting is None
        or not meeting.call.is_rendezvous
        or not meeting.first.process.fact(RAY_PROCESS)
    ):
        return None
    cluster, title = cluster_of(meeting.first.job), meeting.first.process.title
    alike = [p for p in cluster.actors.values() if p.title == title and p.role != "rank"]
    idle = [meeting.first.job.main(p) for p in alike if not cluster.busy_in(p)]
    callers = [
        c for c in callers_of(list(meeting.calls)) if meeting in WaitGraph([c], graph.wait_of)
    ]
    return (
        _uncalled(callers, idle, meeting, [absentee]) if idle and len(idle) == len(alike) else None
    )


def _uncalled(
    callers: list[ThreadNode], idle: list[ThreadNode], meeting: Meeting, roots: Sequence[Node]
) -> Cause | None:
    if not callers or any(caller.ends_soon for caller in callers):
        return None
    them, members = wording.subject(idle), wording.subject(list(meeting.calls))
    label = meeting.call.label
    return Cause(
        "rendezvous-incomplete" if meeting.call.is_rendezvous else "rank-absent",
        "likely",
        callers,
        lambda culprits, _: (
            f"{culprits.waits} for {members} in {label}, and has not asked {them} to join"
        ),
        evidence=[f"{them.is_} idle, with no call to run"],
        help=["call the method on every actor of the group before the first `ray.get`"],
        roots=roots,
        fault="code",
    )


def explain_endless_call(thread: ThreadNode, graph: WaitGraph) -> Cause | None:
    """However much it gets done, it will never let the next call begin."""
    loops = [(f, b) for f in thread.user_frames for b in thread.blocks(f) if b.endless]
    waits = (graph.waits[waiter] for waiter in graph.waiters.get(thread, ()))
    is_in_the_way = any(w.kind is Kind.ANSWER and w.is_demanding and w.is_certain for w in waits)
    if (
        not (loops and is_in_the_way and thread.record.fact(RAY_CALL) is not None)
        or thread.record.tid != thread.process.pid
    ):
        return None
    frame, loop = loops[0]
    return Cause(
        "busy-loop" if thread.motion.is_work else "no-answer",
        "likely",
        [thread],
        lambda culprits, _: f"{culprits} never returns, and another call is queued behind it",
        evidence=[f"the `while True` at line {loop.start} has no way out"],
        help=["an actor runs one call at a time; give the loop a thread, or make the actor async"],
        location=thread.locate(Frame(frame.file, loop.start, frame.function)),
        fault="code",
    )


def explain_unplaced(thread: ThreadNode, graph: WaitGraph) -> Cause | None:
    demand = cluster_of(thread.job).demand
    if (
        not thread.record.fact(RAY_WAIT)
        or context.own_wait(thread, graph) is not Kind.PLACEMENT
        or not (demand.requests or demand.groups)
    ):
        return None
    what, shape = (
        ("a placement group", demand.groups[0])
        if demand.groups
        else ("a task or actor", demand.requests[0])
    )
    total = {name: demand.total.get(name, 0) for name in shape}
    free = {name: total[name] - demand.used.get(name, 0) for name in shape}
    if all(free[name] >= amount for name, amount in shape.items()) and not demand.groups:
        return None  # its worker is about to start
    if is_feasible(demand):
        actors = [p.title for p in cluster_of(thread.job).actors.values()]
        evidence = [f"{_amounts(free)} of the cluster's {_amounts(total)} are free"]
        evidence += [
            f"actors keep theirs while they live: {', '.join(sorted(set(actors))[:4])}"
        ] * bool(actors)
        advice = "ask for less, give idle actors `num_cpus=0`, or end those that are done"
    else:
        evidence = [f"the whole cluster has {_amounts(total)}"]
        advice = "ask for no more than `ray status` shows, or add nodes that have it"
    is_hopeful = demand.is_growing or thread.ends_soon
    return Cause(
        "resources-unavailable",
        "possible" if is_hopeful else "likely",
        [thread],
        lambda culprits, _: (
            f"{culprits.waits} for {what} that needs {_amounts(shape)}, which Ray cannot place"
        ),
        evidence=evidence + ["more nodes are being started"] * demand.is_growing,
        help=[advice],
        status="inconclusive" if is_hopeful else "hang",
        fault="environment",
    )


def _amounts(resources: Mapping[str, float]) -> str:
    return " and ".join(f"{amount:g} {name}" for name, amount in resources.items())
