"""The engine takes all that it knows of libraries from runtimes, in any order."""

import random
from dataclasses import fields, replace
from pathlib import Path

import pytest
from built import at, capture, one_odd_rank, rank
from hangscope.analyzers.cause import Cause

from hangscope.analyzers.job import Job
from hangscope.analyzers.liveness import State
from hangscope.analyzers.node import Node, Wait
from hangscope.analyzers.rules import Clue, Depth, Rule, Rules, combine
from hangscope.model import bundle
from hangscope.plugins.registry import RULES
from hangscope.verdict.examination import judge

BUNDLES = sorted((Path(__file__).parent.parent / "bundles").glob("*/manifest.json"))


def shuffled(seed):
    chance, parts = random.Random(seed), {f.name: getattr(RULES, f.name) for f in fields(RULES)}
    return replace(RULES, **{name: chance.sample(p, len(p)) for name, p in parts.items()})


@pytest.mark.parametrize("manifest", [None, *BUNDLES], ids=lambda m: m and m.parent.name)
def test_the_order_of_rules_makes_no_difference(manifest):
    seen = bundle.load(manifest.parent) if manifest else capture(one_odd_rank(4, odd=2))
    usual = judge(Job(seen, RULES))
    assert usual.findings
    assert all(judge(Job(seen, shuffled(seed))) == usual for seed in range(8))


class Licence(Node):
    def __init__(self, state):
        self.state = state

    def own_state(self, wait):
        return self.state


@pytest.mark.parametrize(("state", "status"), [(State.STUCK, "hang"), (State.ADVANCING, "healthy")])
def test_a_runtime_can_add_a_kind_of_node(state, status):
    licence = Licence(state)

    def explain(node, graph):
        waiters = graph.waiters[node] if node.state is State.STUCK else []
        return Cause("lock-held", "likely", waiters, lambda *_: "none", []) if waiters else None

    own = Rules(
        waits=[Rule(Clue.LIBRARY, lambda thread: Wait([licence], "a licence"))],
        causes=[Rule(Depth.OWN_WAIT, explain, Licence)],
    )
    assert judge(Job(capture([rank(0, 1, at(1))]), combine([RULES, own]))).status == status
