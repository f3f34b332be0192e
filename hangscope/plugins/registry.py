"""The rules of all installed plug-ins together, each guarded so that its error becomes a gap."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cache
from typing import Any

from hangscope.analyzers.liveness import Wait
from hangscope.analyzers.node import Node
from hangscope.analyzers.rules import Rule, Rules
from hangscope.model.capture import Gap
from hangscope.plugins.loading import Entry, gap_for, installed, resolve

# What a rule that has raised is taken to have returned, where that is not None.
_NO_ANSWER: dict[str, Any] = {
    "joint_waits": {},
    "pending_work": (),
    "held_errors": (),
    "foregone": (),
    "obstacles": (),
}


@dataclass(frozen=True, kw_only=True)
class GuardedRules(Rules):
    gaps: list[Gap] = field(default_factory=list)  # grows as plug-ins fail


def guarded_rules() -> GuardedRules:
    """Combine all plug-ins' rules. Each result has its own gaps, so take one for each diagnosis."""
    all_rules, load_gaps = _load()
    gaps = list(load_gaps)
    parts = {
        name: [
            _guard(part, name, entry, gaps)
            for entry, rules in all_rules.items()
            for part in getattr(rules, name)
        ]
        for name in (own.name for own in fields(Rules))
    }
    return GuardedRules(**parts, gaps=gaps)


@cache
def _load() -> tuple[dict[Entry, Rules], list[Gap]]:
    all_rules, gaps = {}, list(installed().gaps)
    for entry, plugin in installed().plugins.items():
        try:
            rules = resolve(plugin.rules or Rules(), Rules)
            _check_rules(rules)
            all_rules[entry] = rules
        except Exception as error:
            gaps.append(gap_for(entry, "to load", error))
    return all_rules, gaps


def _check_rules(rules: Rules) -> None:
    for own in fields(Rules):
        needs_level = str(own.type).startswith("Sequence[Rule[")
        if any(isinstance(part, Rule) != needs_level for part in getattr(rules, own.name)):
            raise TypeError(f"`{own.name}` takes {'only' if needs_level else 'no'} Rule objects")


def _guard(part: Any, name: str, entry: Entry, gaps: list[Gap]) -> Any:
    if isinstance(part, Rule):
        return replace(part, apply=_guard(part.apply, name, entry, gaps))
    if not callable(part):  # a pattern
        return part
    check = _CHECKS.get(name)

    def guarded(*arguments: object) -> Any:
        try:
            answer = part(*arguments)
            if answer is None:
                return _NO_ANSWER.get(name)
            if name in _NO_ANSWER and isinstance(answer, Iterator):
                answer = list(answer)  # a generator raises only as it is read
            if check:
                check(answer)
            return answer
        except Exception as error:
            where = f"in one of its `{name}` rules"
            gap = gap_for(entry, where, error)
            # Its message may differ for each of a million threads.
            if not any(f" {entry.name} failed {where}" in known.problem for known in gaps):
                gaps.append(gap)
            return _NO_ANSWER.get(name)

    return guarded


def _check_wait(wait: object) -> None:
    """Raise now what the solver would, when it could no longer be told whose mistake it is."""
    if not isinstance(wait, Wait) or not all(isinstance(node, Node) for node in wait.on):
        raise TypeError("expected a Wait on nodes of the job")


def _check_joint_waits(waits: Mapping[Node, object]) -> None:
    for wait in {id(wait): wait for wait in waits.values()}.values():
        _check_wait(wait)


_CHECKS: dict[str, Callable[[Any], None]] = {
    "waits": _check_wait,
    "joint_waits": _check_joint_waits,
}

ALL_RULES = list(_load()[0].values())
RULES = guarded_rules()
