"""Saying what could not be seen, once for all the processes that it concerns."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain

from hangscope.analyzers.job import Job
from hangscope.model.capture import Capture, Gap, Process, ranks_among
from hangscope.model.diagnosis import Finding
from hangscope.model.facts import HasFacts
from hangscope.plugins.loading import installed
from hangscope.plugins.registry import GuardedRules
from hangscope.verdict import post_mortem, whereabouts

_MOST_PIDS = 3
_MOST_FACTS = 5


def describe_gaps(job: Job, findings: Sequence[Finding]) -> list[str]:
    affected: dict[str, list[Process]] = defaultdict(list)
    remedies: dict[str, str] = {}
    for process in job.capture.processes:
        for gap in process.gaps:
            affected[gap.problem].append(process)
            remedies.setdefault(gap.problem, gap.remedy)
    lines = [
        f"{_name(group)}: {problem}; {remedies[problem]}" for problem, group in affected.items()
    ]
    if job.is_post_mortem:
        lines += post_mortem.gaps(job, findings)
    elif job.unseen:
        lines.append(whereabouts.unseen_gap(job))
    general = [*job.capture.gaps, *(gap for host in job.capture.hosts for gap in host.gaps)]
    general += _fact_gaps(job.capture)
    if isinstance(job.rules, GuardedRules):
        general += job.rules.gaps
    return lines + list(dict.fromkeys(map(str, general)))


def _fact_gaps(capture: Capture) -> Iterator[Gap]:
    """Yield a gap for the facts that no installed plug-in knows, and for those of a wrong type."""
    # Records that were loaded together share their lists and dictionaries.
    thread_lists = {id(process.threads): process.threads for process in capture.processes}
    records: Iterator[HasFacts] = chain(capture.processes, *thread_lists.values())
    distinct = {id(record.facts): record.facts for record in records if record.facts}
    kinds, unknown, mistyped = installed().fact_kinds, set(), set()
    for facts in distinct.values():
        for name, stored in facts.items():
            if name not in kinds:
                unknown.add(name)
            elif stored is not None and kinds[name].parse(stored) is None:
                mistyped.add(name)
    if unknown:
        problem = f"no installed plug-in knows the facts {_listed(unknown)}, so they were not used"
        yield Gap(problem, "install the plug-in that saved them beside hangscope")
    if mistyped:
        problem = (
            f"the facts {_listed(mistyped)} are stored with a wrong type, so they were not used"
        )
        yield Gap(
            problem, "analyze with the versions of hangscope and its plug-ins that saved them"
        )


def _listed(names: set[str]) -> str:
    shown = [f"`{name}`" for name in sorted(names)[:_MOST_FACTS]]
    return ", ".join(shown) + " and others" * (len(names) > _MOST_FACTS)


def _name(processes: list[Process]) -> str:
    ranks = ranks_among(processes)
    others = [process for process in processes if process.role != "rank"]
    names = [ranks.phrase()] if ranks else []
    names += [f"pid {process.pid} ({process.name})" for process in others[:_MOST_PIDS]]
    if len(others) > _MOST_PIDS:
        names.append(f"{len(others) - _MOST_PIDS} more")
    return ", ".join(names)
