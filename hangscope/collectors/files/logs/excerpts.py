"""Finding the few parts of a large log that are worth reading line by line."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from importlib.util import find_spec

_FEW = 50
_LEAD_IN = 4  # lines before a stack, which may say whose it is
_LONGEST_LINE = 1 << 14  # a progress bar can go on for megabytes without a newline

Search = Callable[[bytes], list[tuple[int, int]]]  # in order, each match's last byte and its needle


def _all_at_once(needles: Sequence[bytes]) -> Search:
    import hyperscan

    matcher = hyperscan.Database()
    matcher.compile(list(needles), ids=list(range(len(needles))), literal=True)

    def search(data: bytes) -> list[tuple[int, int]]:
        found: list[tuple[int, int]] = []
        matcher.scan(data, lambda needle, _, end, *__: found.append((end - 1, needle)))
        return found

    return search


def _one_by_one(needles: Sequence[bytes]) -> Search:
    """Return a far slower search that uses `re`, for the CPUs that have no hyperscan wheel."""
    return lambda data: sorted(
        (match.end() - 1, number)
        for number, needle in enumerate(needles)
        for match in re.finditer(re.escape(needle), data)
    )


class Sieve:
    def __init__(self, reach: Mapping[str, int], repetitive: Container[str]) -> None:
        """Prepare to search for the needles, the literal strings that are the keys of `reach`.

        `reach` says for each how many lines after its own are wanted too. Lines with a `repetitive`
        needle all say the same, so a few of them are enough.
        """
        self._quotas = [_FEW if needle in repetitive else -1 for needle in reach]
        self._reach = list(reach.values())
        searcher = _all_at_once if find_spec("hyperscan") else _one_by_one
        self._search = searcher([needle.encode() for needle in reach])

    def excerpts(self, data: bytes) -> Iterator[tuple[int, int]]:
        """Yield the start and stop offsets of each part of `data` that is worth reading."""
        start = stop = line_end = reached = 0
        quotas = list(self._quotas)
        ahead: deque[int] = deque()  # the ends of lines that an earlier needle has reached
        for place, needle in self._search(data):
            if not quotas[needle]:
                continue
            quotas[needle] -= 1
            if place < line_end and self._reach[needle] <= reached:
                continue
            if place >= stop:
                earliest = max(stop, place - _LONGEST_LINE)
                line_start = place + 1
                for _ in range(1 + _LEAD_IN * (self._reach[needle] > 1)):
                    line_start = data.rfind(b"\n", earliest, max(line_start - 1, 0)) + 1 or earliest
                if line_start > stop:
                    yield from [(start, stop)] * (stop > start)
                    start = line_start
            while ahead and ahead[0] <= place:
                ahead.popleft()
            reached = self._reach[needle]
            while len(ahead) <= reached:
                ahead.append(_line_end(data, ahead[-1] if ahead else place))
            line_end, stop = ahead[0], max(stop, ahead[reached])
        yield from [(start, stop)] * (stop > start)


def _line_end(data: bytes, place: int) -> int:
    return data.find(b"\n", place, place + _LONGEST_LINE) + 1 or min(
        place + _LONGEST_LINE, len(data)
    )
