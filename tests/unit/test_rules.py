"""The engine takes all that it knows of libraries from plug-ins, in any order."""

import random
from dataclasses import fields, replace
from pathlib import Path

import pytest
from built import at, capture, one_odd_rank, rank

from hangscope.analyzers.liveness import State
from hangscope.analyzers.node import Node, Wait
from hangscope.analyzers.rules import Clue, Rule, Rules, combine
from hangscope.model import bundle
from hangscope.plugins.registry import RULES
from hangscope.plugins.servers.facts import ENGINE, Engine
from hangscope.verdict import diagnose

BUNDLES = sorted((Path(__file__).parent.parent / "bundles").glob("*/manifest.json"))


def shuffled(seed):
    chance, parts = random.Random(seed), {f.name: getattr(RULES, f.name) for f in fields(Rules)}
    return replace(RULES, **{name: chance.sample(p, len(p)) for name, p in parts.items()})


@pytest.mark.parametrize("manifest", [None, *BUNDLES], ids=lambda m: m and m.parent.name)
def test_the_order_of_rules_makes_no_difference(manifest):
    seen = bundle.load(manifest.parent) if manifest else capture(one_odd_rank(4, odd=2))
    usual = diagnose(seen)
    assert usual.findings
    assert all(diagnose(seen, shuffled(seed)) == usual for seed in range(8))


class Licence(Node):
    def __init__(self, state):
        self.state = state

    def own_state(self, wait):
        return self.state


@pytest.mark.parametrize(("state", "status"), [(State.STUCK, "hang"), (State.ADVANCING, "healthy")])
def test_a_plugin_can_add_a_kind_of_node_and_needs_no_label_for_it(state, status):
    licence = Licence(state)
    own = Rules(waits=[Rule(Clue.LIBRARY, lambda thread: Wait([licence], "a licence"))])
    diagnosis = diagnose(capture([rank(0, 1, at(1))]), combine([RULES, own]))
    assert (diagnosis.status, len(diagnosis.findings)) == (status, status == "hang")


@pytest.mark.parametrize(("waiting", "status"), [(3, "hang"), (0, "healthy")])
def test_an_engine_that_turns_hangs_only_with_requests_in_its_queue(waiting, status):
    process = rank(0, 1, at(1), busy=True, moving=True)
    process.threads[0].note(ENGINE, Engine(waiting, steps=7, idle_since=0.0))
    assert diagnose(capture([process])).status == status
