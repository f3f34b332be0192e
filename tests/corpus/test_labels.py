"""Rules only label: the corpus is judged alike without them, and each of them is of use in it."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache

from corpus.replay import recordings
from hangscope.analyzers.rules import combine
from hangscope.plugins.registry import _load, guarded_rules
from hangscope.verdict import diagnose, findings
from hangscope.verdict.summary import general_label

captures = cache(lambda: {name: capture for name, capture, _ in recordings()})


def judgement(diagnosis):
    found = {
        (culprit.rank, culprit.host, culprit.pid, culprit.thread, finding.confidence)
        for finding in diagnosis.findings
        for culprit in finding.culprits
    }
    return diagnosis.status, diagnosis.is_fatal, bool(diagnosis.findings), found


def test_with_every_label_off_the_corpus_keeps_its_statuses_and_culprits(monkeypatch):
    labelled = {name: judgement(diagnose(capture)) for name, capture in captures().items()}
    # Not even the words that a device or a logged error brings along.
    monkeypatch.setattr(findings, "_label", lambda root, _, *rest: general_label(root, *rest))
    bare = replace(guarded_rules(), labels=(), advisers=())
    unlabelled = {name: diagnose(capture, bare) for name, capture in captures().items()}
    assert {name: judgement(diagnosis) for name, diagnosis in unlabelled.items()} == labelled
    codes = {finding.code for diagnosis in unlabelled.values() for finding in diagnosis.findings}
    assert codes == {"no-progress", "slow-rank"}


def test_every_label_dead_end_and_obstacle_is_reached_by_some_capture():
    rules, unreached = combine(list(_load()[0].values())), set()

    def noted(rule):
        name = f"{rule.__module__}.{rule.__name__}"
        unreached.add(name)

        def apply(*arguments):
            answer = rule(*arguments)
            answer = list(answer) if isinstance(answer, Iterator) else answer
            if answer:
                unreached.discard(name)
            return answer

        return apply

    rules = replace(
        rules,
        labels=[replace(rule, apply=noted(rule.apply)) for rule in rules.labels],
        dead_ends=list(map(noted, rules.dead_ends)),
        obstacles=list(map(noted, rules.obstacles)),
        claims=list(map(noted, rules.claims)),
    )
    for capture in captures().values():
        diagnose(capture, rules)
    assert unreached == set()
