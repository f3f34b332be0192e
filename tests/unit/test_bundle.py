import json
import shutil
from pathlib import Path

import pytest
from built import capture, one_odd_rank
from harness import Verdict, hangscope

from hangscope.collectors.files.paths import read_paths
from hangscope.errors import HangscopeError
from hangscope.model import bundle, codec
from hangscope.model import capture as model
from hangscope.verdict import diagnose

FIXTURES = Path(__file__).parent.parent / "bundles"


@pytest.fixture
def original():
    return capture(one_odd_rank(12, odd=9), "\n" * 5)


@pytest.fixture
def saved(original, tmp_path):
    return bundle.save(original, tmp_path / "out")


def test_opens_as_it_was_saved(original, saved):
    assert bundle.load(saved) == original


@pytest.mark.parametrize("kind", ["gztar", "zip"])
def test_opens_from_an_archive(original, saved, tmp_path, kind):
    packed = shutil.make_archive(tmp_path / "any-name", kind, saved.parent)
    assert read_paths([packed]) == original


def test_a_second_capture_keeps_the_first_and_is_the_one_opened(original, saved):
    later = capture(one_odd_rank(2, odd=0))
    bundle.save(later, saved.parent)
    assert (bundle.load(saved), read_paths([saved.parent])) == (original, later)


@pytest.mark.parametrize("damage", [b"", b'{"host": "n0", "pid": "x"}', b"\xff\xfe", None])
def test_a_damaged_or_missing_file_is_a_gap_and_not_a_dead_rank(saved, damage):
    victim = saved / "host-n0" / "103.json"
    victim.unlink() if damage is None else victim.write_bytes(damage)
    diagnosis = diagnose(bundle.load(saved))
    assert [(f.code, str(f.ranks)) for f in diagnosis.findings] == [("collective-mismatch", "9")]
    assert "103" in diagnosis.gaps[-1]


def test_a_later_format_asks_for_an_upgrade(saved):
    (saved / "manifest.json").write_text(json.dumps({"hangscope_bundle": 99, "written_by": "7.0"}))
    with pytest.raises(HangscopeError, match="format 99") as refusal:
        bundle.load(saved)
    assert refusal.value.remedy == "upgrade hangscope to 7.0"


@pytest.mark.parametrize("version", range(1, bundle.FORMAT + 1))
def test_every_format_still_opens_whole(version):
    verdict = Verdict(hangscope("analyze", FIXTURES / f"format-{version}", "--json"))
    assert (verdict.blames, verdict.gaps) == (("collective-mismatch", {0: 10}), "")


def test_an_incident_keeps_its_locks_and_operations():
    verdict = Verdict(hangscope("analyze", FIXTURES / "format-1-incident", "--json"))
    assert verdict.cause["summary"] == "2 threads of rank 1 each want a lock that another holds"
    assert sorted(culprit["line"] for culprit in verdict.cause["culprits"]) == [13, 20]


def holds(now, stored):
    """Whether all that was stored is still there."""
    if isinstance(stored, dict):
        return all(key in now and holds(now[key], value) for key, value in stored.items())
    if isinstance(stored, list):
        return len(now) >= len(stored) and all(map(holds, now, stored))
    return now == stored


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("*/host-*/*.json")), ids=lambda p: p.stem)
def test_nothing_of_a_stored_file_is_lost(path):
    record = codec.decode(path.read_bytes(), model.Host if path.stem == "host" else model.Process)
    assert holds(json.loads(codec.encode(record)), json.loads(path.read_bytes()))


@pytest.mark.parametrize("version", [1, 2])
def test_no_field_of_a_released_format_is_gone(version):
    """Fixtures cannot hold every field, and one that is renamed would be dropped in silence."""
    for line in (FIXTURES / f"format-{version}-fields.txt").read_text().splitlines():
        name, *fields = line.split()
        assert set(fields) <= set(getattr(model, name).__struct_fields__), name


def test_format_1_still_says_which_thread_runs_a_future(original, tmp_path):
    original.processes[0].threads[0].serves = ["0x10", "runs 0x20"]
    saved = bundle.save(original, tmp_path)
    (saved / "manifest.json").write_text('{"hangscope_bundle": 1}')
    (thread,) = bundle.load(saved).processes[0].threads
    assert (thread.serves, thread.runs) == (["0x10"], ["0x20"])
