"""A process group that cannot form."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator

from hangscope.analyzers import wording
from hangscope.analyzers.cause import Cause
from hangscope.analyzers.graph import Meeting, MissingRank, WaitGraph
from hangscope.analyzers.job import Job
from hangscope.analyzers.wording import Suspect
from hangscope.model.capture import Process
from hangscope.model.diagnosis import Confidence, Status
from hangscope.plugins.collectives.disagreement import covering

_SETTINGS: dict[str, Callable[[Process], object]] = {
    "world size": lambda process: process.world_size,
    "address": lambda process: process.meeting_point,
}


def explain_differing_settings(job: Job, graph: WaitGraph) -> Iterator[Cause]:
    for meeting in graph.meetings:
        if cause := _differing_settings(meeting):
            yield covering(cause, meeting, graph)


def _differing_settings(meeting: Meeting) -> Cause | None:
    """Ranks that were told different things, whether or not all have come."""
    if meeting.call.operation != "init_process_group":
        return None
    job = meeting.first.job
    for name, read in _SETTINGS.items():
        values = {rank: value for rank, p in sorted(job.ranks.items()) if (value := read(p))}
        counts = Counter(values.values()).most_common()
        if len(counts) < 2:
            continue
        usual, is_tie = counts[0][0], counts[0][1] == counts[1][1]
        sides = {
            value: [job.main(job.ranks[r]) for r in values if values[r] == value]
            for value, _ in counts
        }
        culprits = [
            thread for value, side in sides.items() if is_tie or value != usual for thread in side
        ]
        odd = counts[-1][0]
        few, many = wording.subject(sides[odd]), wording.subject(sides[usual])
        summary = f"{few.has} {name} {odd}, but {many.has} {usual}"
        # Two names can be of one host; two ports cannot be of one store.
        is_alias = (
            name == "address" and str(odd).rpartition(":")[2] == str(usual).rpartition(":")[2]
        )
        if is_alias and any(thread.motion.is_work for thread in job.main_threads):
            continue
        return Cause(
            "rendezvous-incomplete",
            "possible" if is_alias else "likely",
            culprits,
            lambda *_, summary=summary: summary,
            help=[f"give every rank the same {meeting.call.settings}"],
            roots=[meeting],
            fault="environment",
        )
    return None


def never_came(suspect: Suspect, meeting: Meeting, confidence: Confidence) -> Cause:
    label, evidence = meeting.call.label, []
    status: Status = "hang"
    advice = f"every rank must call {label}; see what keeps this one from it"
    if isinstance(suspect, MissingRank) and not suspect.has_exited:
        point = meeting.first.process.meeting_point or ""
        is_local = point.startswith("localhost:")
        evidence = [f"the others meet at {point}"] * bool(point)
        evidence += ["ranks on other hosts could not be seen, and may still be starting"] * (
            not is_local
        )
        confidence, status = ("likely", "hang") if is_local else ("possible", "inconclusive")
        size = meeting.call.size_setting
        advice = f"start the missing ranks, or lower {size} to the number that you start"
    return Cause(
        "rendezvous-incomplete",
        confidence,
        [suspect],
        lambda culprits, waiting: f"{waiting.waits} in {label} for {culprits}, which did not come",
        evidence=evidence,
        help=[advice],
        status=status,
    )


def unformed(meeting: Meeting) -> Cause:
    """All ranks are there, so they cannot reach each other, or mean different groups."""
    advice, evidence = meeting.call.reaching, []
    if meeting.call.operation == "new_group":
        advice = "make the same groups in the same order on every rank: the count is in their names"
        if len({len(thread.process.groups) for thread in meeting.calls}) > 1:
            evidence.append("they have made different numbers of groups before this one")
    return Cause(
        "rendezvous-incomplete",
        "possible",
        [],
        lambda _, waiting: f"{waiting} are all in {meeting.call.label}, and do not meet",
        evidence=evidence,
        help=[advice],
        roots=[meeting],
    )
