"""From the NCCL watchdog's messages to the operations that each rank had issued."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence

from hangscope.collectors.files.logs.notes import Note
from hangscope.collectors.files.logs.roster import is_in_subgroup
from hangscope.model.capture import Group, Operation
from hangscope.model.ranks import RankSet
from hangscope.plugins.torch.flight_recorder import operation_named

_TRANSFERS = {
    "send": "send",
    "recv": "recv",
    "recvanysource": "recv",
}


def groups_of(notes: Mapping[int, Sequence[Note]], size: int) -> dict[int, list[Group]]:
    """Return each rank's process groups and their operations, as its notes show them."""
    views: dict[str, dict[int, Group]] = defaultdict(dict)
    members: dict[str, dict[int, int]] = defaultdict(dict)  # global ranks by their rank within
    told = {rank: list(_by_group(rank, own)) for rank, own in notes.items()}
    seats = {(name, n.number("member"), rank) for rank, own in told.items() for name, n in own}
    shared = {name for (name, _), count in Counter(seat[:2] for seat in seats).items() if count > 1}
    for rank, own in told.items():
        for place, (name, note) in enumerate(own):
            if name in shared and name != "0":  # an id that several groups have
                name = f"{name}.{rank - (note.number('member') or 0)}"
            if (group := views[name].get(rank)) is None:
                group = views[name][rank] = _group(name, note)
            _record(group, note, place)
            members[name][rank] = note.number("member") or 0
    groups: dict[int, list[Group]] = defaultdict(list)
    for name, own_views in views.items():
        ranks = RankSet.span(0, size) if name == "0" else _members(members[name], size)
        _tell_batches_apart(list(own_views.values()))
        _drop_counts_of_transfers(list(own_views.values()))
        for rank, group in own_views.items():
            group.ranks = ranks
            groups[rank].append(group)
    return groups


def _tell_batches_apart(views: Sequence[Group]) -> None:
    """Rename COALESCED operations to "transfer", unless they look like one collective.

    They do if the ranks are at about the same number, and none is in a send or recv.
    """
    made = [operation for view in views for operation in view.operations]
    numbers = [operation.number for operation in made]
    is_level = len(made) > 1 and max(numbers) - min(numbers) <= 1
    if not is_level or any(operation.name in _TRANSFERS.values() for operation in made):
        for operation in made:
            operation.name = "transfer" if operation.name == "coalesced" else operation.name


def _drop_counts_of_transfers(views: Sequence[Group]) -> None:
    """Lower an idle rank's count if it is past the collective in which its peers timed out.

    It cannot have finished a later collective, so that number must count transfers.
    """
    numbers = [op.number for view in views for op in view.collectives if op.name and op.number]
    for view in views:
        if numbers and not view.operations and (view.count or 0) > max(numbers):
            view.issued = [(0.0, min(numbers) - 1)]


def _by_group(rank: int, notes: Sequence[Note]) -> Iterator[tuple[str, Note]]:
    """Yield each timeout, progress or mismatch note with the name of its group.

    A timeout often names no group, so it takes that of the same operation's progress line.
    """
    named = {
        (note.fields.get("number"), note.fields.get("member")): note
        for note in notes
        if note.kind in ("progress", "timeout") and {"group", "group_id"} & note.fields.keys()
    }
    for note in notes:
        if note.kind not in ("timeout", "progress", "mismatch"):
            continue
        tagged = note
        if not {"group", "group_id"} & note.fields.keys():
            tagged = named.get((note.fields.get("number"), note.fields.get("member")), note)
        if "group" in tagged.fields and is_in_subgroup(tagged):
            note.fields.setdefault("description", tagged.fields.get("description", ""))
            yield tagged.fields["group"], note
        elif is_in_subgroup(tagged) or note.number("member") not in (rank, None):
            yield tagged.fields.get("group_id") or "?", note
        else:
            yield "0", note


def _group(name: str, note: Note) -> Group:
    description = note.fields.get("description", "")
    return Group(
        name,
        RankSet(),
        "" if note.kind == "mismatch" else "nccl",
        is_default=name == "0",
        is_queued=note.kind != "mismatch",
        description="" if description in ("undefined", "default_pg") else description,
        has_unknown_members=name != "0",
    )


def _record(group: Group, note: Note, place: int) -> None:
    if note.kind != "progress":
        made = _operation(note, place)
        known = group.operations[0] if group.operations else None
        if known is None or not known.name or made.number < known.number:
            group.operations = [made]
        return
    enqueued, completed = note.number("enqueued") or 0, note.number("completed") or 0
    if not group.issued:
        group.issued = [(0.0, max(enqueued, 0))]
    if not group.operations and 0 < enqueued < completed:  # one of the two counts transfers
        group.operations = [Operation(enqueued, "", place=place + 1000)]
    elif not group.operations and enqueued > max(completed, 0):
        # The name is not given. A timeout that comes later has it, and takes this one's place.
        group.operations = [Operation(max(completed, 0) + 1, "", place=place + 1000)]


def _operation(note: Note, place: int) -> Operation:
    name = note.fields.get("operation", "").lower()
    made = Operation(note.number("number") or 0, _TRANSFERS.get(name) or operation_named(name))
    made.place = place
    if note.kind == "mismatch":
        made.number += 1  # these count from 0
        shape = note.fields.get("shape", "").replace(",", " ").split()[:8]
        made.sizes = [[int(n[:18]) for n in shape]] if "dtype" in note.fields else []
        made.dtypes = [note.fields["dtype"]] if made.sizes else []
        return made
    if name != "coalesced" and (elements := note.number("elements")) is not None:
        made.sizes, made.dtypes = [[elements]], [""]
    return made


def _members(known: Mapping[int, int], size: int) -> RankSet:
    """Infer a group's members from `known`, which maps global ranks to ranks within the group.

    If those are evenly spaced, as most groups are, the lower ranks that are missing are filled in.
    """
    (first, low), *_, (last, high) = sorted(known.items()) * (1 + (len(known) == 1))
    stride = (last - first) // (high - low) if high > low else 1 if first == low else 0
    start = first - low * stride
    if start < 0 or not stride or any(start + n * stride != rank for rank, n in known.items()):
        return RankSet(known)
    return RankSet(range(start, min(last + 1, size), stride))
