"""The reports of NCCL's RAS service, as text or JSON. Its ranks are local to a communicator."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import msgspec

NEEDLES = {" managing GPU": 1, "operation counts": 40}

_SILENT = re.compile(r"Process (?P<pid>\d+) on node (?P<peer>\S+) managing GPU")
_SILENCE = re.compile(r"\s*(Missing communicator data|\d+ job process.* considered dead)")
_COUNTS = re.compile(r"Communicator ranks have different (\w+) operation counts")
_LAUNCHED = re.compile(
    r"(?:(?P<many>\d+) ranks have|Rank (?P<member>\d+) has) "
    r"(?:launched up to operation (?P<count>\d+)|not launched any)"
)
_MEMBER = re.compile(
    r"Rank (?P<member>\d+) .*?-- GPU .*? by process (?P<pid>\d+) on node (?P<peer>\S+)"
)
_TOTAL = re.compile(r"\s*\d+ +\d+ +\d+ +[\d-]+ +(\d+) +\d+ +[A-Z]+ +[A-Z]+")


class Statement(NamedTuple):
    kind: str  # "ras silent" or "ras apart"
    row: int
    text: str
    fields: dict[str, str]


class _Side(NamedTuple):
    launched: int
    size: int
    members: list[tuple[int, dict[str, str]]]  # each with its row


def read_text(rows: Sequence[str]) -> Iterator[Statement]:
    sizes = (int(total[1]) for row in rows if "    " in row and (total := _TOTAL.fullmatch(row)))
    largest, is_silence = None, False
    for index, row in enumerate(rows):
        if "managing GPU" in row and is_silence and (found := _SILENT.search(row)):
            yield Statement("ras silent", index, row.strip(), found.groupdict())
            continue
        is_silence = " process" in row and _SILENCE.match(row) is not None
        if "operation counts" in row and (found := _COUNTS.search(row)):
            largest = max(sizes, default=0) if largest is None else largest
            yield from _apart(found[1], list(_sides(rows, index + 1)), largest)


def _sides(rows: Sequence[str], first: int) -> Iterator[_Side]:
    side = None
    for index in range(first, len(rows)):
        launched, member = _LAUNCHED.search(rows[index]), _MEMBER.search(rows[index])
        if launched:
            yield (side := _Side(int(launched["count"] or 0), int(launched["many"] or 1), []))
        if member and side:
            side.members.append((index, member.groupdict()))
        elif not launched and "information not found" not in rows[index]:
            return


def _apart(operation: str, sides: Sequence[_Side], largest: int) -> Iterator[Statement]:
    """Yield a statement for each rank whose count of `operation` differs from the majority's."""
    size, usual = sum(side.size for side in sides), max(sides, key=lambda s: s.size, default=None)
    for side in sides:
        if usual and side is not usual and (side.size < usual.size or len(sides) == 2):
            is_told = side.size < usual.size or side.launched < usual.launched
            side = side if is_told else usual  # of two equal sides, the one behind
            counts = {
                "count": side.launched,
                "usual": max(s.launched for s in sides if s is not side),
            }
            counts |= {"members": size} | ({"size": size} if size >= largest else {})
            text = f"has launched {side.launched} {operation} calls, its peers {counts['usual']}"
            for row, fields in side.members:
                told = {**fields, **{name: str(value) for name, value in counts.items()}}
                who = f"pid {fields['pid']} on {fields['peer']}"
                yield Statement("ras apart", row, f"{who} {text}", {**told, "operation": operation})


class _Rank(msgspec.Struct):
    rank: int
    host: str = ""
    pid: int = 0
    collective_counts: dict[str, int] = {}

    @property
    def fields(self) -> dict[str, str]:
        return {"member": str(self.rank), "pid": str(self.pid), "peer": self.host}


class _Communicator(msgspec.Struct):
    size: int = 0
    ranks: list[_Rank] = []
    missing_ranks: list[_Rank] = []


class _Report(msgspec.Struct):
    communicators: list[_Communicator] = []


def read_json(text: str) -> Iterator[Statement]:
    """Yield the statements in a JSON report. Raise ValueError if the text is not one."""
    mended = re.sub(r'(?<=\d)(?=\s+"status")', ",", text)  # 2.28.9 leaves that comma out
    report = msgspec.json.decode(mended[mended.index("{") : mended.rindex("}") + 1], type=_Report)
    largest = max((group.size for group in report.communicators), default=0)
    for group in report.communicators:
        for rank in group.missing_ranks:
            yield Statement(
                "ras silent", 0, f"pid {rank.pid} on {rank.host} is silent", rank.fields
            )
        for name in group.ranks[0].collective_counts if group.ranks else ():
            counts = Counter(rank.collective_counts.get(name, 0) for rank in group.ranks)
            sides = [_Side(count, size, []) for count, size in counts.items()]
            by_count = {side.launched: side for side in sides}
            for rank in group.ranks:
                by_count[rank.collective_counts.get(name, 0)].members.append((0, rank.fields))
            yield from _apart(name, sides, largest)
