"""The built-in plug-ins' declarations, and what becomes of facts and of errors."""

import re
from dataclasses import dataclass
from importlib import import_module, metadata
from pathlib import Path

import pytest

from hangscope.collectors.live.records import saved_facts
from hangscope.collectors.redact import Redactor
from hangscope.model.capture import Thread
from hangscope.model.facts import FactKind
from hangscope.model.ranks import RankSet
from hangscope.plugins import loading
from hangscope.plugins.jax.facts import JAX_STATE, XLA_WAIT, JaxState, XlaWait
from hangscope.plugins.plugin import Readers
from hangscope.plugins.ray.facts import RAY_CALL, RAY_PROCESS, RAY_WAIT, RayProcess, RayWait
from hangscope.plugins.servers.facts import RINGS, Ring

ROOT = Path(__file__).parents[2]
FOLDERS = sorted(path.parent.name for path in ROOT.glob("hangscope/plugins/*/rules.py"))
TASK = "c8ef45ccd0112571ffffffffffffffffffffffff01000000"


def test_each_folder_with_rules_is_an_entry_point():
    project = (ROOT / "pyproject.toml").read_text()
    assert re.findall(r'^(\w+) = "hangscope\.plugins\.\1:PLUGIN"', project, re.MULTILINE) == FOLDERS
    assert set(FOLDERS) <= {plugin.name for plugin in loading.installed().plugins.values()}


def test_entry_points_are_read_as_the_standard_library_reads_them():
    points = metadata.entry_points(group=loading.GROUP)
    assert {entry[:2] for entry in loading.entries()} == {(p.name, p.value) for p in points}


def test_each_built_in_fact_and_reader_is_declared():
    files = ROOT.glob("hangscope/plugins/*/facts.py")
    modules = [import_module(f"hangscope.plugins.{path.parent.name}.facts") for path in files]
    kinds = {v for module in modules for v in vars(module).values() if isinstance(v, FactKind)}
    assert kinds <= set(loading.installed().fact_kinds.values())
    for plugin in loading.installed().plugins.values():
        assert isinstance(loading.resolve(plugin.readers or Readers(), Readers), Readers)


def saved(kind, value, secret="not-in-any-fact"):
    (thread := Thread(1, "main")).note(kind, value)
    (redactor := Redactor()).learn([("API_TOKEN", secret)])
    thread.facts = saved_facts(thread.facts, redactor)
    return thread.fact(kind)


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        (RAY_CALL, TASK),
        (RAY_WAIT, RayWait([TASK], 0.5)),
        (
            RAY_PROCESS,
            RayProcess("session_2027-01-02_10-00-00_123456_789", "01000000", False, TASK),
        ),
        (RINGS, [Ring("/psm_4f9a0c7e")]),
        (XLA_WAIT, XlaWait("barrier", "save", RankSet(range(0, 1000, 2)))),
    ],
    ids=lambda part: getattr(part, "name", ""),
)
def test_ids_and_ranks_are_saved_whole(kind, value):
    assert saved(kind, value) == value


def test_secrets_are_masked_in_ids_too_and_names_of_fields_never():
    assert saved(RAY_PROCESS, RayProcess("session", "1"), "session") == RayProcess("***", "1")


@dataclass
class Login:
    keys: dict[str, list[str]]
    cookie: bytes


def test_secrets_are_masked_at_any_depth(monkeypatch):
    kind, key = FactKind("login", Login), "hf_AbCdEfGh1234567890xyz"
    monkeypatch.setitem(loading.installed().fact_kinds, kind.name, kind)
    login = Login({key: [f"with {key}"]}, key.encode())
    assert saved(kind, login) == Login({"***": ["with ***"]}, b"***")


def test_a_fact_that_only_serves_readers_is_not_saved():
    assert saved(JAX_STATE, JaxState(0, 2, "head:1234")) is None


def test_debugging_raises_the_error_of_a_built_in_plugin_only(monkeypatch):
    own, other = loading.entries()[0], loading.Entry("baton", "hangscope_baton:PLUGIN", "1.0")
    monkeypatch.delenv("HANGSCOPE_DEBUG", raising=False)
    gap = loading.gap_for(own, "to load", OSError("no"))
    assert gap.problem == f"the plug-in {own.name} failed to load (OSError: no)"
    monkeypatch.setenv("HANGSCOPE_DEBUG", "1")
    assert "baton" in loading.gap_for(other, "to load", OSError("no")).problem
    with pytest.raises(OSError, match="no"):
        loading.gap_for(own, "to load", OSError("no"))
