"""The rules of all installed plug-ins together, each guarded so that its error becomes a gap."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cache
from typing import Any

from hangscope.analyzers.label import Label
from hangscope.analyzers.liveness import Wait
from hangscope.analyzers.node import Node
from hangscope.analyzers.rules import Rule, Rules
from hangscope.model.capture import Gap
from hangscope.plugins.loading import Entry, gap_for, installed, resolve

Check = Callable[[Any], Any]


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
    """Wrap one item of the field `name` of a plug-in's Rules. A pattern needs no guard."""

    def report(error: Exception) -> None:
        where = f"in one of its `{name}` rules"
        gap = gap_for(entry, where, error)
        # Once, since the message may differ for each of a million threads.
        if not any(f" {entry.name} failed {where}" in known.problem for known in gaps):
            gaps.append(gap)

    def guarded(function: Callable[..., Any], check: Check | None, no_answer: Any) -> Any:
        def call(*arguments: object) -> Any:
            try:
                if (answer := function(*arguments)) is None:
                    return no_answer
                answer = check(answer) if check else answer
            except Exception as error:
                report(error)
                return no_answer
            if isinstance(answer, Label) and callable(answer.summary):  # which is called later
                return replace(answer, summary=guarded(answer.summary, _text, answer.code))
            return answer

        return call

    check, no_answer = _ANSWERS.get(name, (None, None))
    if isinstance(part, Rule):
        return replace(part, apply=guarded(part.apply, check, no_answer))
    return guarded(part, check, no_answer) if callable(part) else part


def _text(text: object) -> str:
    if not isinstance(text, str):
        raise TypeError(f"expected str, and got {type(text).__name__}")
    return text


def _label(label: object) -> Label:
    if not (isinstance(label, Label) and type(label.help) is type(label.evidence) is list):
        raise TypeError("expected a Label, whose help and evidence are lists")
    summaries = [] if callable(label.summary) else [label.summary]
    for text in (label.code, *summaries, *label.help, *label.evidence):
        _text(text)
    return label


def _wait(wait: object) -> Wait[Node]:
    if not isinstance(wait, Wait) or not all(isinstance(node, Node) for node in wait.on):
        raise TypeError("expected a Wait on nodes of the job")
    return wait


def _joint_waits(waits: Mapping[Node, object]) -> Mapping[Node, object]:
    for wait in {id(wait): wait for wait in waits.values()}.values():
        _wait(wait)
    return waits


# By field of Rules: a check that raises at once what the engine would raise later, when it could
# no longer tell whose mistake it is; and what a rule that has failed is taken to have returned.
# `list` runs a generator to its end.
_ANSWERS: dict[str, tuple[Check, Any]] = {
    "waits": (_wait, None),
    "joint_waits": (_joint_waits, {}),
    "labels": (_label, None),
    "activities": (_text, None),
    "titles": (_text, None),
    "pending_work": (list, ()),
    "obstacles": (list, ()),
    "held_errors": (list, ()),
}

RULES = guarded_rules()
