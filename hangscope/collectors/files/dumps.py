"""From the Flight Recorder dumps of a job's ranks to its processes."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import reduce
from operator import and_

from hangscope.collectors.files.dump_file import RankDump
from hangscope.collectors.files.recorded import recorded_process, still_thread
from hangscope.model.capture import Capture, Gap, Group, Operation
from hangscope.model.ranks import MAX_RANK, RankSet
from hangscope.model.timing import History

_NUMBER = re.compile(r"\d+")
Dumps = dict[int, RankDump]


def to_capture(files: Sequence[tuple[str, RankDump]]) -> Capture:
    capture = Capture()
    groups, histories = _latest(_sets(files, capture.gaps), capture.gaps)
    views: dict[tuple[str, RankSet], dict[int, Group]] = defaultdict(dict)
    for rank, own in groups.items():
        for group in own:
            views[group.key][rank] = group
    size = max((*(rank + 1 for rank in groups), *(ranks.stop for _, ranks in views)), default=0)
    is_size_known = any(ranks for _, ranks in views)
    for (_, ranks), members in views.items():
        if not ranks:
            _fill_members(members, size)
        _drop_doubtful_counts(members)
        _reopen_abandoned(members, groups)
    for rank, own in sorted(groups.items()):
        process = recorded_process("dump", rank=rank, world_size=size if is_size_known else None)
        process.groups, process.history = own, histories.get(rank)
        pending = [op for group in own for op in group.operations if not op.is_done]
        if pending and (frames := min(pending, key=lambda op: op.place).frames):
            process.threads = [still_thread(0, "MainThread", [frames])]
        capture.processes.append(process)
    return capture


def _sets(files: Sequence[tuple[str, RankDump]], gaps: list[Gap]) -> dict[str, Dumps]:
    """Group the dumps that were written together, by name pattern and then by rank."""
    shapes: dict[str, list[tuple[str, RankDump]]] = defaultdict(list)
    for name, dump in files:
        shapes[_NUMBER.sub("0", name)].append((name, dump))
    sets: dict[str, Dumps] = defaultdict(dict)
    for alike in shapes.values():
        field = _rank_field(alike)
        for name, dump in alike:
            possible = _possible_ranks(dump)
            if field is not None:
                match = list(_NUMBER.finditer(name))[field]
                key = f"{name[: match.start()]}*{_NUMBER.sub('*', name[match.end() :])}"
                sets[key][int(match[0])] = dump
            elif possible and len(possible) == 1:
                sets[name][next(iter(possible))] = dump
            else:
                gaps.append(
                    Gap(f"{name} does not say whose dump it is", "end its name in its rank")
                )
    return sets


def _rank_field(files: Sequence[tuple[str, RankDump]]) -> int | None:
    """Return which of the numbers in the files' names is the rank. No dump states its own rank."""
    rows = [list(_NUMBER.finditer(name)) for name, _ in files]
    possible = [_possible_ranks(dump) for _, dump in files]

    def fits(field: int) -> bool:
        first = rows[0][field]
        if len(files) == 1 and "/" in first.string[first.end() :] and not is_labelled(field):
            return False
        numbers = [int(row[field][0][:12]) for row in rows]
        agreed = sum(not ranks or n in ranks for n, ranks in zip(numbers, possible, strict=True))
        return max(numbers) < MAX_RANK and agreed > len(files) / 2

    def is_labelled(field: int) -> bool:
        before = rows[0][field].string[: rows[0][field].start()]
        return re.search(r"(?<!local[_-])rank[_-]?$", before, re.IGNORECASE) is not None

    def merit(field: int) -> tuple[bool, int, int]:
        return is_labelled(field), len({row[field][0] for row in rows}), field

    return max(filter(fits, range(len(rows[0]))), key=merit, default=None)


def _possible_ranks(dump: RankDump) -> RankSet | None:
    """Return the ranks that could have written the dump, which lists only its own rank's groups."""
    known = [group.ranks for group in dump.groups if group.ranks]
    return reduce(and_, known) if known else None


def _latest(
    sets: dict[str, Dumps], gaps: list[Gap]
) -> tuple[dict[int, list[Group]], dict[int, History | None]]:
    """Return each rank's groups and timing history, from the latest run.

    Sets of dumps that differ in ranks or backend belong to one run. If two share a rank and a
    backend, the older is from an earlier run, and is left out.
    """
    groups: dict[int, list[Group]] = defaultdict(list)
    histories: dict[int, History | None] = {}
    taken: set[tuple[int, bool]] = set()
    for name in sorted(sets, key=lambda name: -max(d.latest for d in sets[name].values())):
        is_gloo = any(g.backend == "gloo" for d in sets[name].values() for g in d.groups)
        claims = {(rank, is_gloo) for rank in sets[name]}
        if claims & taken:
            gaps.append(Gap(f"{name} are dumps of an earlier run, left out", "pass them alone"))
            continue
        taken |= claims
        for rank, dump in sets[name].items():
            names = {group.name for group in groups[rank]}
            groups[rank] += [group for group in dump.groups if group.name not in names]
            if not (is_gloo and histories.get(rank)):  # training runs on the non-gloo backend
                histories[rank] = dump.history
    return groups, histories


def _fill_members(views: dict[int, Group], size: int) -> None:
    is_default = any(group.is_default for group in views.values())
    ranks = RankSet.span(0, size) if is_default else RankSet(views)
    for group in views.values():
        group.ranks, group.has_unknown_members = ranks, not is_default


def _drop_doubtful_counts(views: dict[int, Group]) -> None:
    """Clear the `pg_status` counts if a rank's last operation is a transfer: they may count it."""
    if any(op.transfer for group in views.values() for op in group.operations[-1:]):
        for group in views.values():
            group.issued = []


def _reopen_abandoned(views: dict[int, Group], groups: dict[int, list[Group]]) -> None:
    """Mark a rank's very last gloo operation as unfinished, if it may have timed out.

    gloo retires an operation that timed out like any other. It is taken as finished if several
    members have dumps, and all end on the same operation.
    """
    last = {r: g.operations[-1] for r, g in views.items() if g.backend == "gloo" and g.operations}
    newest = max((op.number for op in last.values()), default=0)
    is_agreed = len(last) > 1 and len({(o.number, o.name, _inputs(o)) for o in last.values()}) == 1
    if is_agreed or any(not op.is_done for op in last.values()):
        return
    for rank, op in last.items():
        places = (group.operations[-1].place for group in groups[rank] if group.operations)
        if op.number == newest and op.place == max(places):
            op.is_done = False


def _inputs(operation: Operation) -> str:
    return str((operation.sizes, operation.dtypes)) if operation.name == "all_reduce" else ""
