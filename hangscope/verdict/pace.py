"""Adding its pace to the diagnosis of a job that advances, and naming the ranks that slow it."""

from __future__ import annotations

import bisect
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from itertools import accumulate, pairwise

from hangscope import hostnames
from hangscope.analyzers import wording
from hangscope.analyzers.call import SYNCHRONISING
from hangscope.analyzers.job import Job
from hangscope.model.capture import Frame
from hangscope.model.diagnosis import Address, Culprit, Diagnosis, Finding, Link, Location, Pace
from hangscope.model.ranks import RankSet
from hangscope.model.timing import Line
from hangscope.plugins.pace.analysis import StragglerAnalysis, study, suspect
from hangscope.plugins.pace.step_waits import StepWaits
from hangscope.plugins.pace.stragglers import Lateness, imbalance
from hangscope.verdict import whereabouts

_COLUMNS = 120
_READING_SECONDS, _DUMPING_SECONDS = 1.0, 6.0  # a process's first dump imports for seconds
_CAUGHT = {"rank-absent", "collective-stalled"}
_TIMING = "TORCH_NCCL_ENABLE_TIMING=1"
_DOINGS = {"loader": "waiting for its data loader", "garbage": "collecting garbage"}
_ADVICE = {
    "loader": "speed up its loading: see its disk and data, or raise `num_workers`",
    "garbage": "call `gc.disable()`, and `gc.collect()` on all ranks at the same step",
}
_SPREAD = "spread that work over the ranks, or move it to the background"


def add_pace(diagnosis: Diagnosis, job: Job) -> None:
    is_open = _may_be_of_running_job(diagnosis, job) or diagnosis.status in ("healthy", "slow")
    if not is_open:
        return
    found = study(job)
    if diagnosis.status == "healthy" and (rank := suspect(job, found)) is not None:
        diagnosis.needs_more_steps = True
        diagnosis.help.append(
            f"the others have waited for rank {rank}, in too few steps to tell whether it slows "
            "the job; attach again later, or with a longer --duration"
        )
    if found:
        _judge_pace(diagnosis, found, job)


def _judge_pace(diagnosis: Diagnosis, found: StragglerAnalysis, job: Job) -> None:
    lateness = None if found.is_unproven else found.lateness
    is_running = found.is_current(0) or _was_dumped_by_turns(job) if job.is_post_mortem else True
    doubt = ""
    if diagnosis.status == "hang" and not is_running:
        soon = f"they were dumped only {wording.duration(found.idle)} after their last operations"
        doubt = f"{soon}, so the job may be running or hung"
        if not found.is_current(_DUMPING_SECONDS):
            if found.is_current(5 * _DUMPING_SECONDS):
                diagnosis.findings[0].evidence.append(f"{soon}; a job that runs can look the same")
                for caught in diagnosis.findings:
                    caught.confidence = "possible"
            return
        # Only where the late ranks are the missing ones is this what any of its steps looks like.
        if not (lateness and all(not lateness.ranks - f.ranks for f in diagnosis.findings)):
            diagnosis.findings, diagnosis.status = [], "inconclusive"
            diagnosis.summary += f"; but {doubt}"
            diagnosis.help = ["dump again in a minute, or attach to the job"]
            return
    if not (job.is_post_mortem or found.is_current(_READING_SECONDS)):
        return
    finding = _of_lateness(found, lateness, job) if lateness else _of_throttles(found, job)
    diagnosis.pace = _pace(found, lateness, finding)
    if finding:
        finding.evidence += [doubt] * bool(doubt)
        whereabouts.annotate([finding], job)
        own = [f for f in diagnosis.findings if f.status == "slow" and f.ranks - finding.ranks]
        diagnosis.findings = [finding, *own]
        diagnosis.status, diagnosis.summary, diagnosis.help = "slow", finding.summary, []
    elif job.is_post_mortem and is_running and not job.log:
        diagnosis.findings, diagnosis.status = [], "inconclusive"
        diagnosis.summary = f"{job.world.phrase()} were completing collectives as they were dumped"
    if found.is_unproven and found.lateness and not finding:
        diagnosis.help.append(
            f"the CPU of {found.lateness.ranks.phrase()} issues collectives late, which costs "
            f"nothing while its GPU has work; {_TIMING} would show whether it has"
        )
    elif found.sheet.source == "issues" and not finding:
        diagnosis.help.append(f"a slow GPU would not show in these times; with {_TIMING} it does")


def _may_be_of_running_job(diagnosis: Diagnosis, job: Job) -> bool:
    """Its dumps catch it in some collective, which then looks like a hang."""
    codes = {finding.code for finding in diagnosis.findings}
    return job.is_post_mortem and not (codes and job.log) and codes <= _CAUGHT


def _was_dumped_by_turns(job: Job) -> bool:
    """Whether a rank has finished what another, by its dump, had yet to issue."""
    finished: dict[Hashable, int] = defaultdict(int)
    groups = [group for process in job.ranks.values() for group in process.groups]
    for group in groups:
        done = (op.number for op in group.operations if op.is_done and op.name in SYNCHRONISING)
        # gloo counts the last as done even where it timed out.
        finished[group.key] = max(finished[group.key], max(done, default=0) - (not group.is_queued))
    return any(g.count is not None and g.count < finished[g.key] for g in groups)


def _pace(found: StragglerAnalysis, lateness: Lateness | None, finding: Finding | None) -> Pace:
    sheet, count = found.sheet, len(found.sheet.steps)
    steps = lateness.steps if lateness else range(count // 2 if count > 12 else 0, count)
    seconds = sum(sheet.steps[steps.start : steps.stop]) or 1.0
    if lateness:
        slowdown = lateness.slowdown
    elif finding:
        slowdown = max(throttle.ratio or 1.0 for throttle in found.throttles.values())
    else:
        slowdown = 1.0 if found.is_unproven else imbalance(sheet, steps)
    waiting = {
        r: sum(waits[steps.start : steps.stop]) / seconds for r, waits in sheet.waits.items()
    }
    shown = _shown_steps(sheet, steps)
    return Pace(
        slowdown,
        sum(sheet.steps[shown.start :]),
        waiting,
        _shares(sheet, shown),
        finding.ranks if finding else RankSet(),
        found.is_settled,
    )


def _shown_steps(sheet: StepWaits, steps: range) -> range:
    """With some before them, short of a job's start or another long pause."""
    first, longest = steps.start, 3 * max(sheet.steps[steps.start :])
    while first > max(steps.start - len(steps), 0) and sheet.steps[first - 1] < longest:
        first -= 1
    return range(first, len(sheet.steps))


def _shares(sheet: StepWaits, steps: range) -> dict[int, bytes]:
    """Each column shows the step that is under way at its middle."""
    ends = list(accumulate(sheet.steps[steps.start :]))
    middles = ((column + 0.5) * ends[-1] / _COLUMNS for column in range(_COLUMNS))
    chosen = [steps.start + min(bisect.bisect(ends, at), len(ends) - 1) for at in middles]
    scales = [100 / (step or 1) for step in sheet.steps]

    def row(waits: list[float]) -> bytes:
        percents = [min(max(round(w * s), 0), 100) for w, s in zip(waits, scales, strict=True)]
        return bytes(map(percents.__getitem__, chosen))

    return {rank: row(waits) for rank, waits in sheet.waits.items()}


def _amount(slowdown: float) -> str:
    if slowdown < 1.95:
        return f"by {slowdown - 1:.0%}"
    return f"{slowdown:.1f}-fold" if slowdown < 10 else f"{slowdown:,.0f}-fold"


def _seconds(seconds: float) -> str:
    return f"{seconds * 1000:.0f} ms" if seconds < 0.995 else wording.duration(seconds)


def _locate(job: Job, rank: int, line: Line | None) -> Location | None:
    main = job.main(job.ranks[rank])
    return main.locate(Frame(line.file, line.line, line.function)) if line else None


def _culprits(job: Job, ranks: RankSet, location: Location | None) -> list[Culprit]:
    processes = map(job.ranks.__getitem__, ranks)
    return [Culprit(p.rank, p.host or None, p.pid or None, None, location) for p in processes]


def _of_lateness(found: StragglerAnalysis, lateness: Lateness, job: Job) -> Finding:
    sheet, place, ranks = found.sheet, found.place, lateness.ranks
    throttle = found.throttles.get(lateness.worst)
    is_on_gpu = throttle is not None or (
        place is None and sheet.source == "arrivals" and _is_queued(job)
    )
    location = _locate(job, lateness.worst, place.line) if place else None
    doing = _DOINGS.get(place.occupation, "") if place else ""
    stage = _stage(job, ranks) if sheet.has_transfers else ""
    hosts = {job.ranks[rank].host for rank in ranks}
    if not (stage or (len(hosts) == 1 and len(job.capture.hosts) > 1) or sheet.source == "glances"):
        ranks = lateness.latest
    who = f"{stage} ({ranks.phrase()}) slows" if stage else _slows(ranks)
    why = ": its GPU is throttled" if throttle else f", {doing}" * bool(doing)
    others = job.world - lateness.ranks
    first = next(iter(others))
    seconds = sum(sheet.steps[lateness.steps.start : lateness.steps.stop])
    waited = sum(sheet.usual[lateness.steps.start : lateness.steps.stop]) / seconds
    meeting = _locate(job, first, _meeting_line(job, first))
    finding = Finding(
        code="slow-rank",
        status="slow",
        confidence="possible" if sheet.trusts_clocks else "likely",
        summary=f"{who} the job {_amount(lateness.slowdown)}{why}",
        culprits=_culprits(job, ranks, location),
        waiting_ranks=others,
        chain=[
            Link(
                0,
                others.phrase(),
                f"waiting {waited:.0%} of the time",
                meeting,
                False,
                others,
                _address(job, first),
            ),
            Link(
                1,
                ranks.phrase(),
                doing or "late",
                location,
                True,
                ranks,
                _address(job, lateness.worst),
            ),
        ],
        location=location,
        shown=_address(job, lateness.worst) if location else None,
        observation=f"{place.own:.0%} of its time; of the others', {place.others:.0%}"
        if place
        else "",
        evidence=list(_evidence(found, lateness, ranks, job)),
        help=[_advice(found, job, stage, is_on_gpu=is_on_gpu)],
    )
    if throttle:
        _blame_gpus(finding, found, job)
    return finding


def _slows(ranks: RankSet) -> str:
    return f"{ranks.phrase()} {'slows' if len(ranks) == 1 else 'slow'}"


def _is_queued(job: Job) -> bool:
    return any(group.is_queued for group in next(iter(job.ranks.values())).groups)


def _address(job: Job, rank: int) -> Address:
    process = job.ranks[rank]
    return Address(rank, process.host, process.pid, job.main(process).record.tid)


def _meeting_line(job: Job, rank: int) -> Line | None:
    """Where it waits most."""
    if not (profile := job.ranks[rank].profile):
        return None
    counts = Counter(profile.ticks)
    held = {n: s for n, s in enumerate(profile.spots) if s.occupation in ("collective", "transfer")}
    return held[max(held, key=counts.__getitem__)].line if held else None


def _stage(job: Job, ranks: RankSet) -> str:
    """Its ranks are the replicas of one part of the model: a group, or several alike."""
    groups = {g.ranks for rank in ranks for g in job.ranks[rank].groups if not g.is_default}
    within = RankSet(r for own in groups if len(own) > 1 and not own - ranks for r in own)
    has_replicas = any(len(own) > 1 for own in groups)
    is_block = len(job.world) % len(ranks) == 0 and all(b == a + 1 for a, b in pairwise(ranks))
    # One rank may as well be a link of a ring.
    if len(ranks) == 1 or (within != ranks and (has_replicas or not is_block)):
        return ""
    if 0 in ranks:
        return "the first pipeline stage"
    return "the last pipeline stage" if job.world.stop - 1 in ranks else "one pipeline stage"


def _evidence(
    found: StragglerAnalysis, lateness: Lateness, named: RankSet, job: Job
) -> Iterator[str]:
    sheet, steps = found.sheet, lateness.steps
    seconds = wording.duration(sum(sheet.steps[steps.start : steps.stop]))
    if sheet.source == "glances":
        yield f"for {seconds}, the others spent {lateness.share:.0%} more of their time waiting"
    elif sheet.merged > 1:
        yield f"it cost {_seconds(lateness.seconds)} in the last {seconds}"
    else:
        each = _seconds(lateness.seconds / max(lateness.delays, 1))
        often = "each" if lateness.delays == len(steps) else lateness.delays
        yield f"it was about {each} late in {often} of {len(steps)} steps, over {seconds}"
    if rest := lateness.ranks - named:
        yield f"less late, and perhaps only behind it: {rest.phrase()}"
    if lateness.by_turns > 0.09:
        lost = f"{lateness.by_turns:.0%} more of the time"
        yield f"they are also late by turns, as with uneven batches, which loses {lost}"
    if sheet.trusts_clocks:
        yield "a clock that is that far ahead would look the same"
    profile = job.ranks[lateness.worst].profile
    if profile and profile.starved > lateness.share / 2:
        yield f"it lacked a core for {profile.starved:.0%} of the time"
    if found.place and found.place.occupation == "loader":
        workers = map(job.main, job.children(job.ranks[lateness.worst]))
        stacks = (stack for worker in workers for stack in worker.record.stacks)
        lines = Counter(own[-1].position for s in stacks if (own := job.stack_of(s).own))
        for (file, line), _ in lines.most_common(1):
            yield f"its workers were mostly at {file.rpartition('/')[2]}:{line}"


def _advice(found: StragglerAnalysis, job: Job, stage: str, *, is_on_gpu: bool) -> str:
    if stage and not (found.place and found.place.occupation in _ADVICE):
        return "move layers from that stage to the others"
    if found.sheet.has_transfers and found.place and found.place.occupation not in _ADVICE:
        return f"{_SPREAD}; if it is a pipeline stage, move layers from it to the others"
    if found.place:
        return _ADVICE.get(found.place.occupation, _SPREAD)
    if is_on_gpu:
        return "compare its inputs and its GPU with the others'"
    if job.is_post_mortem:
        return "`hangscope attach` on the running job shows the line at which it spends that time"
    return "attach with a longer --duration, to see the line at which it spends that time"


def _of_throttles(found: StragglerAnalysis, job: Job) -> Finding | None:
    """The times of issue cannot show a slow GPU: all CPUs wait for it alike."""
    ratios = {rank: t.ratio for rank, t in found.throttles.items() if t.ratio}
    if not ratios or found.sheet.source != "issues":
        return None
    ranks = RankSet(ratios)
    amount = _amount(max(ratios.values()))
    finding = Finding(
        code="slow-rank",
        status="slow",
        confidence="likely",
        summary=f"{_slows(ranks)} the job, at most {amount}: its GPU is throttled",
        culprits=_culprits(job, ranks, None),
        waiting_ranks=job.world - ranks,
        evidence=[f"{_TIMING} would show what that costs"],
    )
    _blame_gpus(finding, found, job)
    return finding


def _blame_gpus(finding: Finding, found: StragglerAnalysis, job: Job) -> None:
    own = {rank: throttle for rank, throttle in found.throttles.items() if rank in finding.ranks}
    finding.fault, finding.bad_hosts = "gpu", sorted({job.ranks[rank].host for rank in own})
    finding.evidence.insert(0, str(next(iter(own.values()))))
    hosts = hostnames.fold(finding.bad_hosts)
    finding.help = [
        f"have the cooling and power of {hosts} checked, and restart the job without it"
    ]
