"""Comparing the variables of ranks that went different ways."""

from __future__ import annotations

import re
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from hangscope.analyzers.alignment import common_depth
from hangscope.analyzers.thread import ThreadNode
from hangscope.frames import has_own_code
from hangscope.frameworks import RANK_NAME
from hangscope.model.capture import Frame
from hangscope.model.diagnosis import Difference
from hangscope.model.ranks import RankSet
from hangscope.model.variables import Operand, Value, Variables

Nodes = tuple[int | None, ...]  # an index into each rank's values, or None where it has no such
_UNSET, _GONE = -1, -2
_MISSING = {_UNSET: Value("flag", "not set"), _GONE: Value("flag", "gone with its frame")}
_DEEPEST, _MOST_KEYS = 7, 3
_BLANK = re.compile(r"None|0 items|nan|-?inf|shape \[(\d+, )*0(, \d+)*]")


class Contrast(NamedTuple):
    """A variable of which the odd ranks have values that none of the others has."""

    name: str
    nodes: Nodes
    doubt: int  # 0 for a flag on which the others agree, and more for what often differs by chance
    is_agreed: bool  # among the others
    is_identity: bool  # it follows from the rank, or is the process's id
    is_flag: bool = False
    has_other_keys: bool = False
    depth: int = 0  # the steps from where the search began


class Comparison:
    """The variables of some odd ranks and of some usual ones, object by object."""

    def __init__(self, odd: Iterable[ThreadNode], usual: Iterable[ThreadNode]) -> None:
        odd, usual = ([t for t in side if t.process.variables] for side in (odd, usual))
        self._threads, self._odd = [*odd, *usual], len(odd)
        self._ranks: list[Variables] = [v for t in self._threads if (v := t.process.variables)]
        self._scopes = [
            {(_file_name(scope.file), scope.line): scope.names for scope in rank.scopes}
            for rank in self._ranks
        ]
        self.users_names = set[str]()  # of variables that both sides have in the user's code
        self._rows = list(self._walk(self._shared_variables(), _DEEPEST)) if odd and usual else []
        # A leaf may stand for many objects, such as all empty lists, and so identifies none.
        self._counterparts: dict[tuple[int, int], Nodes] = {}
        for _, nodes, _ in self._rows:
            for rank, node in enumerate(nodes):
                if node is not None and self._value(rank, node).parts:
                    self._counterparts.setdefault((rank, node), nodes)

    def __bool__(self) -> bool:
        return bool(self._rows)

    @property
    def has_first_rank_alone(self) -> bool:
        sides = self._threads[: self._odd], self._threads[self._odd :]
        return any([thread.rank for thread in side] == [0] for side in sides)

    def everything(self) -> Iterator[Contrast]:
        """Yield what sets the odd ranks apart, of all that their shared frames lead to."""
        return self._contrasts(self._rows)

    def of(self, operand: Operand, file: str, scope: int) -> Iterator[Contrast]:
        """Yield an operand if it sets the odd ranks apart, or else those of its parts that do."""
        name, nodes = self._resolve(operand, _file_name(file), scope)
        if own := self._contrast(name, nodes, 0):
            yield own
        else:
            yield from self._contrasts(self._walk([(name, nodes)], 3))

    def lost(self, operand: Operand, file: str, scope: int) -> Contrast | None:
        """Return an operand that only one side still has."""
        name, nodes = self._resolve(operand, _file_name(file), scope)
        if self._is_on_both_sides(nodes) or set(nodes) == {None}:
            return None
        return Contrast(
            name, tuple(_GONE if node is None else node for node in nodes), 0, True, False
        )

    def describe(self, contrast: Contrast) -> Difference:
        read = [(rank, node) for rank, node in enumerate(contrast.nodes) if node is not None]
        keys = {rank: self._keys(rank, node) for rank, node in read}
        known = [own for own in keys.values() if own is not None]
        common = frozenset.intersection(*known) if known else frozenset()
        sides: dict[str, list[int]] = defaultdict(list)
        for rank, node in read:
            words = self._value(rank, node).text
            if extra := sorted((keys[rank] or common) - common):
                listed = ", ".join(key[1:-1] for key in extra[:_MOST_KEYS])
                words += f", with {listed}{', …' * (len(extra) > _MOST_KEYS)}"
            sides[words].append(self._threads[rank].rank or 0)
        return Difference(contrast.name, [(RankSet(own), words) for words, own in sides.items()])

    def _value(self, rank: int, node: int) -> Value:
        return _MISSING.get(node) or self._ranks[rank].values[node]

    def _keys(self, rank: int, node: int) -> frozenset[str] | None:
        """Return a dict's plain keys, or None if they were not read."""
        value = self._value(rank, node)
        keys = frozenset(step for step in value.parts if step.startswith("['"))
        return keys if value.parts or value.text == "0 items" else None

    def _shared_variables(self) -> Iterator[tuple[str, Nodes]]:
        """Yield the variables of the frames and files that both sides have, innermost first."""
        stacks = [[scope for scope in rank.scopes if scope.line] for rank in self._ranks]
        # A library's wrapper that each side has called from elsewhere holds unrelated things.
        paths = [[(_file_name(s.file), s.line, s.at) for s in stack] for stack in stacks]
        depth = common_depth([paths[0], paths[-1]])
        next_functions = [
            [place[:2] for place in path[depth:][:1]] for path in (paths[0], paths[-1])
        ]
        depth += next_functions[0] == next_functions[1] != []
        common = [
            [
                stack[i].names if path[i:] and path[i][:2] == paths[0][i][:2] else {}
                for stack, path in zip(stacks, paths, strict=True)
            ]
            for i in reversed(range(depth))
        ]
        scopes = self._ranks[0].scopes[::-1]
        users = (s for s in scopes if not s.line or has_own_code([Frame(s.file, 0, "")]))
        named = [[own.get((_file_name(s.file), s.line), {}) for own in self._scopes] for s in users]
        for tables in (*common, *named):
            for name in dict.fromkeys(name for table in tables for name in table):
                nodes = tuple(table.get(name) for table in tables)
                if any(tables is own for own in named) and self._is_on_both_sides(nodes):
                    self.users_names.add(name)
                yield name, nodes

    def _is_on_both_sides(self, nodes: Nodes) -> bool:
        return all(set(side) != {None} for side in (nodes[: self._odd], nodes[self._odd :]))

    def _walk(
        self, starts: Iterable[tuple[str, Nodes]], deepest: int
    ) -> Iterator[tuple[str, Nodes, int]]:
        """Take the same steps in all ranks at once, and yield each object by its shortest name."""
        waiting, seen = deque((name, nodes, 0) for name, nodes in starts), set[Nodes]()
        while waiting:
            name, nodes, depth = row = waiting.popleft()
            if nodes in seen or not self._is_on_both_sides(nodes):
                continue
            yield row
            parts = self._parts(nodes)
            if steps := dict.fromkeys(step for own in parts for step in own):
                seen.add(nodes)
            for step in steps if depth < deepest else ():
                waiting.append((name + step, tuple(own.get(step) for own in parts), depth + 1))

    def _parts(self, nodes: Nodes) -> list[dict[str, int]]:
        return [{} if n is None else self._value(rank, n).parts for rank, n in enumerate(nodes)]

    def _resolve(self, operand: Operand, file: str, scope: int) -> tuple[str, Nodes]:
        """Follow an operand in each rank, for as far as it was read.

        A rank that has left the function has no such variable. Its object is then the one that it
        has where the others have theirs.
        """
        name, *steps = operand.steps
        nodes: Nodes = tuple(own.get((file, scope), {}).get(name) for own in self._scopes)
        if set(nodes) == {None} and not operand.is_parameter:
            nodes = tuple(own.get((file, 0), {}).get(name) for own in self._scopes)
        if set(nodes) == {None} and steps:
            nodes = self._only_owner_of(steps[0]) or nodes
        for step in steps:
            parts = self._parts(nodes := self._completed(nodes))
            if not any(step in own for own in parts):
                values = (self._value(r, node) for r, node in enumerate(nodes) if node is not None)
                is_sized = any(value.kind == "size" for value in values)  # as in `x.shape[0]`
                return name, nodes if is_sized and step[0] == "." else (None,) * len(nodes)
            name, nodes = name + step, tuple(o.get(step, _UNSET) if o else None for o in parts)
        return name, self._completed(nodes)

    def _completed(self, nodes: Nodes) -> Nodes:
        known = (self._counterparts.get((r, n)) for r, n in enumerate(nodes) if n is not None)
        others = next(filter(None, known), nodes)
        return tuple(
            other if own is None else own for own, other in zip(nodes, others, strict=True)
        )

    def _only_owner_of(self, step: str) -> Nodes | None:
        """Return the one object with such an attribute, for a method that every rank has left."""
        rows = set(self._counterparts.values())
        owners = [nodes for nodes in rows if any(step in own for own in self._parts(nodes))]
        return owners[0] if len(owners) == 1 else None

    def _contrasts(self, rows: Iterable[tuple[str, Nodes, int]]) -> Iterator[Contrast]:
        for name, nodes, depth in rows:
            found = self._contrast(name, nodes, depth)
            if found and found.is_agreed and not found.is_identity and self._is_telling(nodes):
                yield found

    def _is_telling(self, nodes: Nodes) -> bool:
        """Whether a value that no guard tests may mean something. A loss or a time does not."""
        values = [self._value(rank, node) for rank, node in enumerate(nodes) if node is not None]
        is_witnessed = sum(node is not None for node in nodes[self._odd :]) > 1
        is_vague = {value.kind for value in values} in ({"float"}, {"string"})
        return is_witnessed or not is_vague or any(_BLANK.fullmatch(v.text) for v in values)

    def _contrast(self, name: str, nodes: Nodes, depth: int) -> Contrast | None:
        values = {rank: self._value(rank, n) for rank, n in enumerate(nodes) if n is not None}
        is_alike = len({value.text for value in values.values()}) < 2
        if is_alike and not any(value.kind == "size" and value.parts for value in values.values()):
            return None
        keys = {rank: self._keys(rank, node) for rank, node in enumerate(nodes) if node is not None}
        has_keys = None not in keys.values()
        marks = {rank: (v.text, has_keys and keys[rank]) for rank, v in values.items()}
        odd = {mark for rank, mark in marks.items() if rank < self._odd}
        usual = {mark for rank, mark in marks.items() if rank >= self._odd}
        if not (odd and usual and odd.isdisjoint(usual)):
            return None
        # Batches rightly differ in size, but not in being empty.
        blank = [_BLANK.fullmatch(value.text) is not None for value in values.values()]
        is_stark = blank == [rank < self._odd for rank in values]
        doubt = 0 if is_stark else _doubt(list(values.values()))
        is_agreed = len(usual) == 1 or is_stark
        is_flag = any(value.kind == "flag" for value in values.values())
        has_other_keys = has_keys and all(keys.values()) and len(set(keys.values())) > 1
        is_named_so = RANK_NAME.fullmatch(name.rpartition(".")[2]) is not None
        is_identity = is_named_so or self._is_identity(values)
        return Contrast(name, nodes, doubt, is_agreed, is_identity, is_flag, has_other_keys, depth)

    def _is_identity(self, values: dict[int, Value]) -> bool:
        if any(value.kind != "integer" for value in values.values()):
            return False
        numbers = {self._threads[rank]: int(value.text) for rank, value in values.items()}
        return any(
            all(number in own(thread) for thread, number in numbers.items())
            for own in (_ranks_of, _ids_of)
        )


def _ranks_of(thread: ThreadNode) -> list[int | None]:
    local = thread.process.environment.get("LOCAL_RANK", "")
    return [int(local) if local.isdecimal() else None, thread.rank]


def _ids_of(thread: ThreadNode) -> list[int | None]:
    return [thread.process.inner_pid, *(own.tid for own in thread.process.threads)]


def _doubt(values: Sequence[Value]) -> int:
    """Return how often values of this sort differ between ranks by chance, from 0 to 4."""
    kinds, texts = {value.kind for value in values}, {value.text for value in values}
    if len(kinds) > 1 or "flag" in kinds or any(map(_BLANK.fullmatch, texts)):
        return 0
    if kinds == {"integer"}:
        numbers = sorted(map(int, texts))
        # A rank that has skipped something is often a step ahead in all its counts.
        return 3 if numbers[-1] - numbers[0] == 1 else 2
    return 1 if kinds <= {"size", "object"} else 4


def _file_name(file: str) -> str:
    """Return as much of a file's path as is the same on all hosts."""
    return file.rpartition("-packages/")[2] if "-packages/" in file else file.rpartition("/")[2]
