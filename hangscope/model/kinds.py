"""Storing records that are alike once: as one example, and a row of what differs for each record.

A row begins with the number of its kind. A process's row goes on with the rows of its threads and
those of its groups. The remaining values belong at the places that the kind lists in `varies`.

Records that are read back share every part that does not differ, and are never changed in place.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import cache
from itertools import chain, islice, repeat, starmap
from types import NoneType, UnionType
from typing import Any, Generic, NamedTuple, TypeVar, Union, get_args, get_origin

from msgspec import Struct, ValidationError
from msgspec.structs import astuple, fields, replace

from hangscope.model.capture import Frame, Group, Process, Thread
from hangscope.model.codec import convert, encode
from hangscope.model.ranks import RankSet

Row = list[Any]
Place = list[str | int]  # the keys and indices that lead to a value, as jq's `setpath` takes them
Example = TypeVar("Example")

_LONG_RANKS = 40  # characters, from which a group's members are not repeated in each row
_SCALARS = {str, int, float, bool, RankSet}


class Kind(Struct, Generic[Example], omit_defaults=True):
    example: Example
    varies: list[list[Place]] = []  # for each value of a row, all the places that have it


class Kinds(Struct):
    processes: list[Kind[Process]] = []
    threads: list[Kind[Thread]] = []
    groups: list[Kind[Group]] = []


def to_rows(processes: Sequence[Process]) -> tuple[Kinds, list[Row]]:
    """Sort the processes into kinds, and return those with a row for each process."""
    kinds = Kinds()
    threads = iter(_rows([t for p in processes for t in p.threads], _thread_key, kinds.threads))
    groups = iter(_rows([g for p in processes for g in p.groups], _group_key, kinds.groups))
    bare = [replace(process, threads=[], groups=[]) for process in processes]
    rows = _rows(bare, _process_key, kinds.processes)
    for process, row in zip(processes, rows, strict=True):
        row[1:1] = [*islice(threads, len(process.threads))], [*islice(groups, len(process.groups))]
    return kinds, rows


def from_rows(kinds: Kinds, rows: Sequence[Row]) -> list[Process]:
    """Return the process of each row. Raise ValidationError if a row does not fit its kind."""
    try:
        threads = _nested(kinds.threads, [row[1] for row in rows])
        groups = _nested(kinds.groups, [row[2] for row in rows])
        processes: list[Process] = _records(kinds.processes, rows, start=3)
    except (LookupError, TypeError, ValueError) as error:
        raise ValidationError(f"a row does not fit its kind: {error}") from None
    # Each is a copy, since processes are told apart by identity.
    return [
        replace(process, threads=own_threads, groups=own_groups)
        for process, own_threads, own_groups in zip(processes, threads, groups, strict=True)
    ]


# Records with the same key are of one kind. Keys affect only a bundle's size, never its content.


def _process_key(process: Process) -> Hashable:
    timing = process.history and len(process.history.kinds), process.profile is None
    shape = process.role, len(process.command), timing, id(process.variables)
    return shape, *process.environment, *process.facts


def _thread_key(thread: Thread) -> Hashable:
    shape = len(thread.samples), len(thread.descriptors), thread.syscall is None, *thread.facts
    return shape, encode(thread.native), *map(_stack_key, thread.stacks)


def _group_key(group: Group) -> Hashable:
    ranks = group.ranks if len(str(group.ranks)) > _LONG_RANKS else None
    operations = [(op.name, _stack_key(op.frames)) for op in group.operations]
    return group.is_default, ranks, len(group.issued), len(group.activity), *operations


def _stack_key(frames: list[Frame]) -> Hashable:
    return tuple([(frame.file, frame.line, *frame.locals) for frame in frames])


def _positions(keys: Iterable[Hashable]) -> dict[Any, list[int]]:
    positions = defaultdict(list)
    for position, key in enumerate(keys):
        positions[key].append(position)
    return positions


def _rows(
    records: Sequence[Example], key: Callable[[Example], Hashable], kinds: list[Kind[Example]]
) -> list[Row]:
    """Return a row for each record, and add their kinds to `kinds`."""
    rows: list[Row] = [[]] * len(records)
    for positions in _positions(map(key, records)).values():
        alike = [records[position] for position in positions]
        # An idle thread has the same counters in each sample, and its row holds them once.
        columns: dict[bytes, tuple[Sequence[Any], list[Place]]] = {}
        for place, values in _differences(alike, []):
            columns.setdefault(encode(values), (values, []))[1].append(place)
        for position, *row in zip(positions, *(own for own, _ in columns.values()), strict=True):
            rows[position] = [len(kinds), *row]
        kinds.append(Kind(alike[0], [places for _, places in columns.values()]))
    return rows


def _differences(values: Sequence[Any], place: Place) -> Iterator[tuple[Place, Sequence[Any]]]:
    """Yield each innermost place at which the values differ, with what each has there."""
    first = values[0]
    if values.count(first) == len(values):
        return
    keys = _keys(first) if len(set(map(type, values))) == 1 else None
    if keys is None or not (isinstance(first, Struct) or all(_keys(v) == keys for v in values)):
        yield place, values
        return
    for key, inner in zip(keys, zip(*map(_opener(first), values), strict=True), strict=True):
        yield from _differences(inner, [*place, key])


def _keys(value: Any) -> Sequence[str | int] | None:
    """Return the keys or indices that a value has in JSON, or None if it has no parts."""
    if isinstance(value, Struct):
        names = value.__struct_fields__
        return range(len(names)) if value.__struct_config__.array_like else names
    if isinstance(value, dict):
        return list(value)
    return range(len(value)) if isinstance(value, (list, tuple)) else None


def _opener(value: Any) -> Callable[[Any], Iterable[Any]]:
    """Return the function that lists the parts of such a value."""
    if isinstance(value, Struct):
        return astuple
    return dict.values if isinstance(value, dict) else iter


class _Column(NamedTuple):
    """What each record of a kind has at one place."""

    values: list[Any]
    has_repeats: bool  # most occur more than once, and equal ones are then the same object


def _nested(kinds: Sequence[Kind[Any]], lists: list[list[Row]]) -> list[list[Any]]:
    records = iter(_records(kinds, list(chain.from_iterable(lists)), start=1))
    return [list(islice(records, len(rows))) for rows in lists]


def _records(kinds: Sequence[Kind[Any]], rows: Sequence[Row], start: int) -> list[Any]:
    """Build the records a column at a time, which leaves the loops over ranks to C."""
    records: list[Any] = [None] * len(rows)
    for number, positions in _positions([row[0] for row in rows]).items():
        if number not in range(len(kinds)):
            raise ValueError(f"there is no kind {number}")
        kind = kinds[number]
        stored = list(zip(*map(rows.__getitem__, positions), strict=True))[start:]
        if len(stored) != len(kind.varies):
            raise ValueError(f"it has {len(stored)} values and needs {len(kind.varies)}")
        places = [(place, index) for index, own in enumerate(kind.varies) for place in own]
        built = _build(kind.example, type(kind.example), places, _column_reader(stored))
        alike = built.values if built else [kind.example] * len(positions)
        for position, record in zip(positions, alike, strict=True):
            records[position] = record
    return records


def _column_reader(stored: Sequence[Sequence[Any]]) -> Callable[[int, Any], _Column]:
    @cache
    def read(index: int, type_: Any) -> _Column:
        values = convert(stored[index], list[type_])
        types = set(map(type, values)) - {NoneType}
        if (
            len(types) > 1
            or not types <= _SCALARS
            or 2 * len(distinct := set(values)) > len(values)
        ):
            return _Column(values, False)
        shared = {value: value for value in distinct}
        return _Column(list(map(shared.__getitem__, values)), True)

    return read


def _build(
    example: Any, type_: Any, places: list[tuple[Place, int]], read: Callable[[int, Any], _Column]
) -> _Column | None:
    """Return copies of the example with the rows' values at `places`, or None if none differs."""
    within = defaultdict(list)
    for place, index in places:
        if not place:
            return read(index, type_)
        within[place[0]].append((place[1:], index))
    if not within:
        return None
    if (keys := _keys(example)) is None:
        raise ValueError("a place lies within a value that has no parts")
    parts: list[Iterable[Any]] = []
    varied = []
    # A key that the example lacks is a field of a later release, and is passed over.
    for key, part, own in zip(
        keys, _opener(example)(example), _types(example, type_), strict=False
    ):
        column = _build(part, own, within[key], read) if key in within else None
        parts.append(column.values if column else repeat(part))
        varied += [column] if column else []
    if not varied:
        return None
    contents = zip(*parts, strict=False)
    if not all(column.has_repeats for column in varied):
        return _Column(_assemble(example, contents), False)
    identities = list(zip(*(map(id, column.values) for column in varied), strict=True))
    distinct = dict(zip(identities, contents, strict=True))
    made = dict(zip(distinct, _assemble(example, distinct.values()), strict=True))
    return _Column(list(map(made.__getitem__, identities)), 2 * len(made) <= len(identities))


def _assemble(example: Any, contents: Iterable[tuple[Any, ...]]) -> list[Any]:
    """Return a value of the example's type for each tuple of parts."""
    if isinstance(example, Struct):
        return list(starmap(type(example), contents))
    if isinstance(example, dict):
        return list(map(dict, map(zip, repeat(example), contents)))
    return list(map(type(example), contents))


def _types(value: Any, declared: Any) -> Iterable[Any]:
    """Return the declared types of the parts of a value."""
    if isinstance(value, Struct):
        return _field_types(type(value))
    if get_origin(declared) in (Union, UnionType):
        declared = next(one for one in get_args(declared) if get_origin(one) is type(value))
    inner = get_args(declared) or (Any,)
    return inner if isinstance(value, tuple) else repeat(inner[-1])


@cache
def _field_types(record: type[Struct]) -> list[Any]:
    return [field.type for field in fields(record)]
