import codecs
import errno
import gzip
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from built import at, capture, one_odd_rank, rank
from harness import Verdict, hangscope, needs
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from hangscope.collectors.files.paths import read_paths
from hangscope.errors import HangscopeError
from hangscope.model import bundle, codec, kinds, migrations, timing
from hangscope.model import capture as model
from hangscope.model.capture import Capture, Descriptor, Gap, Group, LogEvent, Syscall
from hangscope.model.ranks import RankSet
from hangscope.verdict import diagnose

FIXTURES = Path(__file__).parent.parent / "bundles"
MANY = 8 * bundle.MANY_HOSTS
MISMATCH = [("collective-mismatch", "9")]
of_any_size = pytest.mark.parametrize("size", [24, MANY])


@pytest.fixture
def size():
    return 24


@pytest.fixture
def original(size):
    return capture(one_odd_rank(size, odd=9), "\n" * 5)


@pytest.fixture
def saved(original, tmp_path):
    return bundle.save(original, tmp_path / "out")


def findings(diagnosis):
    return [(finding.code, str(finding.ranks)) for finding in diagnosis.findings]


def json_in(path):
    return json.loads(gzip.decompress(data) if (data := path.read_bytes())[0] == 31 else data)


def file_of(folder, host):
    (path,) = folder.glob(f"host-{host}.json*")
    return path


@of_any_size
def test_opens_as_it_was_saved(original, tmp_path):
    original.processes.sort(key=lambda process: -process.pid)
    original.log, original.gaps = [LogEvent("timeout", "late", "log", 3)], [Gap("unseen", "look")]
    assert bundle.load(bundle.save(original, tmp_path)) == original


def test_hosts_whose_names_differ_only_in_odd_characters_stay_apart(tmp_path):
    names = ["a/b", "a_b", "a:b", "x" * 300]
    job = capture([replace(rank(n, 4, at(1)), host=name) for n, name in enumerate(names)])
    assert bundle.load(bundle.save(job, tmp_path)) == job


few = st.sampled_from([0, 1, 2**63])
facts = st.recursive(
    st.none() | st.booleans() | few | st.sampled_from(["", "a", 0.5]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("ab"), inner),
    max_leaves=4,
)
ends = st.none() | st.tuples(st.sampled_from("ab"), st.sampled_from("ab"))
threads = st.builds(
    model.Thread,
    few,
    st.just("worker"),
    st.lists(st.builds(model.Sample, st.just(0.5), st.sampled_from("RS"), few, few), max_size=2),
    stacks=st.builds(lambda step: [[at(3, step=step)]], few),
    syscall=st.none() | st.builds(Syscall, st.just("futex"), st.none() | few),
    descriptors=st.lists(
        st.builds(Descriptor, few, st.just("client"), st.just(""), ends=ends), max_size=1
    ),
    facts=st.fixed_dictionaries({"of a plug-in": facts}),
)
processes = st.builds(
    model.Process,
    st.just("n0"),
    few,
    threads=st.lists(threads, max_size=3),
    groups=st.lists(st.builds(Group, st.just("0"), st.builds(RankSet.of, st.integers(0, 2)))),
    profile=st.none() | st.builds(timing.Profile, st.just([]), st.binary(max_size=2), st.just(1.0)),
    pipes=st.dictionaries(st.sampled_from("ab"), st.sampled_from("rw")),
)


@given(st.lists(processes, max_size=6))
def test_processes_come_back_from_their_rows_however_they_differ(given_processes):
    stored = codec.encode(kinds.to_rows(given_processes))
    assert kinds.from_rows(*codec.decode(stored, tuple[kinds.Kinds, list])) == given_processes


@pytest.mark.parametrize("size", [8, MANY])
def test_a_stack_is_stored_once_though_its_variables_and_counters_differ(tmp_path, size):
    ranks = [rank(n, size, at(3, "train_step", rank=n)) for n in range(size)]
    for process in ranks:
        for sample in process.threads[0].samples:
            sample.cpu_ns = 7_000_000 + process.rank
    saved = bundle.save(capture(ranks), tmp_path)
    text = str([json_in(path) for path in saved.iterdir() if "copy" not in path.name])
    assert (text.count("train_step"), text.count("7000005")) == (1, 1)


@pytest.mark.parametrize("size", [MANY])
def test_like_ranks_share_their_records(saved):
    loaded = bundle.load(saved).processes
    first, neighbour, far = loaded[0], loaded[1], loaded[80]
    assert first.groups[0] is neighbour.groups[0]
    assert first.threads[0].stacks is neighbour.threads[0].stacks
    assert first.threads[0] is far.threads[0]  # which has the same id on another host


@needs("jq")
def test_the_manual_s_jq_program_gives_the_records():
    manual = (FIXTURES.parent.parent / "docs" / "formats.md").read_text()
    program = re.search(r"jq '(\s*def .*?)'", manual, re.DOTALL)[1]
    path = FIXTURES / "format-3" / "host-node1.json"
    printed = subprocess.check_output(["jq", "-c", program, path]).splitlines()
    by_jq, loaded = (
        [codec.decode(line, model.Process) for line in printed],
        bundle.load(path.parent),
    )
    # jq rounds the nanoseconds of a group's operations.
    assert [(p.rank, p.threads, p.groups and p.groups[0].issued) for p in by_jq] == [
        (p.rank, p.threads, p.groups and p.groups[0].issued) for p in loaded.processes
    ]


@of_any_size
@pytest.mark.parametrize("kind", ["gztar", "zip"])
def test_opens_from_an_archive(original, saved, tmp_path, kind):
    packed = shutil.make_archive(tmp_path / "any-name", kind, saved.parent)
    assert read_paths([packed]) == original


def test_opens_after_an_editor_on_windows_has_saved_it(original, saved):
    for path in saved.iterdir():
        text = json.dumps(json_in(path), indent=2).replace("\n", "\r\n")
        path.write_bytes(codecs.BOM_UTF8 + text.encode())
    assert read_paths([saved]) == original


@pytest.mark.parametrize("size", [MANY])
def test_opens_after_its_files_were_unpacked(original, saved):
    for path in list(saved.glob("*.gz")):
        path.with_suffix("").write_bytes(gzip.decompress(path.read_bytes()))
        path.unlink()
    assert read_paths([saved]) == original


def test_a_second_capture_keeps_the_first_and_is_the_one_opened(original, saved):
    later = capture(one_odd_rank(2, odd=0))
    bundle.save(later, saved.parent)
    assert (bundle.load(saved), read_paths([saved.parent])) == (original, later)


@pytest.mark.parametrize("size", [24, 2 * MANY])
def test_hosts_add_their_parts_apart(original, tmp_path, size):
    half = size // 16
    first = Capture(original.hosts[:half], original.processes[: 8 * half])
    saved = bundle.save(first, tmp_path)
    bundle.add(Capture(original.hosts[half:], original.processes[8 * half :]), saved)
    loaded = bundle.load(saved)
    assert (sorted(loaded.processes, key=lambda p: p.rank), loaded.gaps) == (original.processes, [])


@of_any_size
def test_a_host_that_is_added_again_keeps_its_processes(original, saved):
    names = sorted(saved.iterdir())
    original.hosts[1].captured_at = "later"
    bundle.add(Capture([original.hosts[1]]), saved)
    assert (bundle.load(saved), sorted(saved.iterdir())) == (original, names)


@pytest.mark.parametrize("version", [1, 2])
def test_a_bundle_may_hold_hosts_of_several_formats(tmp_path, version):
    folder = shutil.copytree(FIXTURES / f"format-{version}", tmp_path / "bundle")
    old, new = bundle.load(folder), capture([rank(0, 1, at(1))])
    bundle.add(new, folder)
    assert bundle.load(folder) == Capture(new.hosts + old.hosts, new.processes + old.processes)


def with_first_row(change):
    def damage(path):
        stored = json_in(path)
        stored["processes"][0] = change(stored["processes"][0])
        path.write_text(json.dumps(stored))

    return damage


DAMAGES = {
    "missing": Path.unlink,
    "empty": lambda path: path.write_bytes(b""),
    "cut short": lambda path: path.write_bytes(path.read_bytes()[:60]),
    "no text": lambda path: path.write_bytes(b"\x1f\x8b\xff\xfe"),
    "an unknown kind": with_first_row(lambda row: [-1, *row[1:]]),
    "a short row": with_first_row(lambda row: row[:-1]),
    "a wrong type": with_first_row(lambda row: [*row[:-1], "seven"]),
}


@of_any_size
@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_or_missing_file_is_a_gap_and_not_a_dead_rank(saved, size, damage):
    DAMAGES[damage](file_of(saved, "n2"))
    loaded = read_paths([saved])
    assert loaded.ranks == RankSet.span(0, size) - RankSet.span(16, 24)
    assert (findings(diagnose(loaded)), ["n2" in g.problem for g in loaded.gaps]) == (
        MISMATCH,
        [True],
    )


@given(st.data())
def test_any_value_in_a_host_s_file_gives_a_capture(data):
    files = {path.name: path.read_bytes for path in (FIXTURES / "format-3").iterdir()}
    stored = json.loads(files["host-node1.json"]())
    holder, key = stored, data.draw(st.sampled_from(sorted(stored)))
    while (
        (inner := holder[key]) and isinstance(inner, (list, dict)) and data.draw(st.integers(0, 7))
    ):
        keys = sorted(inner) if isinstance(inner, dict) else range(len(inner))
        holder, key = inner, data.draw(st.sampled_from(keys))
    holder[key] = data.draw(facts)
    loaded = bundle.read(files | {"host-node1.json": lambda: json.dumps(stored).encode()})
    assert len(loaded.processes) == 4 or loaded.gaps


@pytest.mark.parametrize("size", [MANY])
def test_either_copy_of_the_kinds_is_enough(original, saved):
    copy, first = sorted(saved.glob("kinds-*"))
    first.write_bytes(b"")
    assert bundle.load(saved).processes == original.processes
    copy.unlink()
    diagnosis = diagnose(read_paths([saved]))
    assert (diagnosis.status, copy.stem in str(diagnosis.gaps)) == ("inconclusive", True)


def test_a_disk_that_fills_keeps_the_ranks_and_no_part_of_a_file(tmp_path, monkeypatch):
    worker = replace(rank(0, 2, at(1)), pid=7, role="worker", title="x" * 9000)
    job, rename = capture([worker, *one_odd_rank(2, odd=0)]), os.replace

    def refuse_large_files(draft, path):
        if os.path.getsize(draft) > 9000:
            raise OSError(errno.ENOSPC, "No space left on device")
        rename(draft, path)

    monkeypatch.setattr(os, "replace", refuse_large_files)
    with pytest.raises(OSError, match="No space"):
        bundle.save(job, tmp_path)
    (saved,) = tmp_path.iterdir()
    assert sorted(os.listdir(saved)) == ["host-n0.json", "manifest.json"]
    loaded = bundle.load(saved)
    assert (loaded.processes, "pid 7" in str(loaded.gaps)) == (job.processes[1:], True)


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


@pytest.mark.parametrize("damage", [b"", b'{"host": "n", "pid": 1, "threads": [3]}', b"[]", None])
def test_a_damaged_or_missing_process_of_an_old_format_is_a_gap(tmp_path, damage):
    folder = shutil.copytree(FIXTURES / "format-2", tmp_path / "bundle")
    victim = folder / "host-node1" / "11617.json"
    victim.unlink() if damage is None else victim.write_bytes(damage)
    loaded = bundle.load(folder)
    assert (str(loaded.ranks), ["11617" in gap.problem for gap in loaded.gaps]) == ("0-1", [True])


def holds(now, stored):
    """Whether all that was stored is still there, in its place or where it has been moved."""
    if isinstance(stored, dict):
        runs = [f"runs {key}" for key in now.get("runs", [])]
        now = now | now.get("facts", {}) | {"serves": now.get("serves", []) + runs}
        return all(key in now and holds(now[key], value) for key, value in stored.items())
    if isinstance(stored, list):
        return len(now) >= len(stored) and all(map(holds, now, stored))
    return now == stored


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("*/host-*/*.json")), ids=lambda p: p.stem)
def test_nothing_of_an_old_file_is_lost(path):
    loaded = bundle.load(path.parent.parent)
    record = {"host": loaded.hosts[0], **{str(p.pid): p for p in loaded.processes}}[path.stem]
    assert holds(json.loads(codec.encode(record)), json_in(path))


def fields_of(version):
    lines = (FIXTURES / f"format-{version}-fields.txt").read_text().splitlines()
    return {name: fields for name, *fields in map(str.split, lines)}


def old_process(version, **fields):
    """Return the process that a bundle of that format gives for a file with these fields."""
    files = {
        "manifest.json": {"hangscope_bundle": version},
        "host-n/host.json": {"name": "n"},
        "host-n/1.json": {"host": "n", "pid": 1, **fields},
    }
    loaded = bundle.read({name: json.dumps(stored).encode for name, stored in files.items()})
    assert loaded.gaps == []
    return loaded.processes[0]


# These became facts, which are kept as they were stored.
OF_PLUGINS = {
    *("XlaWait", "RayWait", "RayDemand", "RayProcess"),
    *("MpiCall", "Ring", "Engine", "Accelerator"),
}


@pytest.mark.parametrize("version", range(1, bundle.FORMAT + 1))
def test_no_field_of_any_format_is_gone(version):
    """Fixtures cannot hold every field, and one that is renamed would be dropped in silence."""
    for name, fields in fields_of(version).items():
        if name in OF_PLUGINS:
            continue
        record = getattr(model, name, None) or getattr(timing, name)
        stored = {field: [] for field in fields}
        if name in ("Process", "Thread"):
            migrations.migrate(stored if name == "Process" else {"threads": [stored]}, version)
        assert set(stored) <= set(record.__struct_fields__), name
        if record.__struct_config__.array_like:
            assert list(record.__struct_fields__[: len(fields)]) == fields, name


def test_format_2_keeps_what_it_knew_of_libraries_as_facts():
    threads = [{"tid": 1, "name": "", "ray_call": "c7", "awaits_zeromq": True}]
    process = old_process(2, zeromq_peers=[5], threads=threads)
    (thread,) = process.threads
    assert (process.facts, thread.facts) == ({"zeromq_peers": [5]}, {"ray_call": "c7"})
    assert thread.awaits_channel


def test_format_1_still_says_which_thread_runs_a_future():
    threads = [{"tid": 1, "name": "", "serves": ["0x10", "runs 0x20"]}]
    (thread,) = old_process(1, threads=threads).threads
    assert (thread.serves, thread.runs) == (["0x10"], ["0x20"])


def test_format_1_opens_with_the_highest_rank_that_it_allowed():
    process = old_process(1, rank=4_194_302, groups=[{"name": "0", "ranks": "0-4194303"}])
    assert (process.rank, len(process.groups[0].ranks)) == (4_194_302, 1 << 22)
