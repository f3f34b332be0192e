"""Every rank's state by host, and the hosts that are alike."""

from __future__ import annotations

from collections import Counter, defaultdict

from hangscope import hostnames
from hangscope.analyzers.hosts import missing_hosts
from hangscope.analyzers.job import Job
from hangscope.model.overview import STATES, AlikeHosts, HostRow, RankMap, State
from hangscope.model.ranks import RankSet
from hangscope.verdict.overview.states import States

_LONGEST_ROW = 16


def rank_map(job: Job, states: States, moved: RankSet) -> RankMap:
    marks = dict(states.ranks)
    marks |= {rank: "moved" for rank in moved if marks.get(rank) in STATES[STATES.index("moved") :]}
    homes = {rank: host.name for host in job.capture.hosts for rank in host.exited_ranks}
    if missing := missing_hosts(job):  # which of them has which rank is not known
        homes |= dict.fromkeys(job.unseen, hostnames.fold(host.name for host in missing))
    homes |= {rank: main.process.host for rank, main in states.main_threads.items()}
    by_host: dict[str, list[int]] = defaultdict(list)
    for rank in sorted(marks):
        by_host[homes.get(rank, "")].append(rank)
    rows = [
        _row(name, ranks[start : start + _LONGEST_ROW], marks)
        for name, ranks in by_host.items()
        for start in range(0, len(ranks), _LONGEST_ROW)
    ]
    rows.sort(key=lambda row: row.ranks[0])
    patterns: dict[tuple[bool, tuple[State, ...]], list[HostRow]] = defaultdict(list)
    for row in rows:
        patterns[bool(row.name), row.states].append(row)
    alike = [
        AlikeHosts(
            same,
            RankSet(rank for row in same for rank in row.ranks).phrase(),
            len({row.name for row in same if row.name}),
        )
        for same in patterns.values()
    ]
    alike.sort(key=lambda group: (STATES.index(group.rows[0].worst), len(group.rows)))
    counts = Counter(marks.values())
    return RankMap(
        rows,
        alike,
        {state: counts[state] for state in STATES if counts[state]},
        sum(map(bool, by_host)) + max(len(missing) - 1, 0),
        max(map(len, by_host), default=0),
        {name: ranks[0] for name, ranks in by_host.items() if name},
    )


def _row(name: str, ranks: list[int], marks: dict[int, State]) -> HostRow:
    pattern = tuple(marks[rank] for rank in ranks)
    return HostRow(name, ranks, pattern, min(set(pattern), key=STATES.index))
