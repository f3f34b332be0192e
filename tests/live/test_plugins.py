"""A third party's plug-in, from its own wheel: on this host, on others, and when it is broken."""

import re
import shutil
import subprocess
import sys
import sysconfig
import textwrap
import venv
from pathlib import Path

import pytest
from harness import PYTHON, Job, Verdict, hangscope
from network import Network, hiding, needs_network

from hangscope.model import bundle
from hangscope.plugins import api

ROOT = Path(__file__).parents[2]
SAMPLE = ROOT / "tests" / "sample_plugin"
HOLDERS = {"disk": "other", "printer ***": "MainThread"}
SECRET = "hunter-two-horse"
HANG = """
    import threading
    from baton import Baton

    disk, printer = Baton("disk"), Baton(f"printer {os.environ['API_TOKEN']}")
    both = threading.Barrier(2, action=ready)

    def work(first, second):
        first.take(); both.wait()
        second.take()  # culprit

    threading.Thread(target=work, args=(disk, printer), name="other").start()
    work(printer, disk)
"""


class Installation:
    """An environment apart from that of the tests, which shares their hangscope."""

    def __init__(self, folder):
        venv.create(folder, symlinks=True)
        self.python = folder / "bin" / "python"
        (self.packages,) = folder.glob("lib/*/site-packages")
        (self.packages / "shared.pth").write_text(f"{ROOT}\n{sysconfig.get_path('purelib')}\n")

    def run(self, *arguments, prefix=(), env=()):
        # The harness names the Python of the tests, which this replaces.
        launcher = ["sh", "-c", 'shift; exec "$0" "$@"', self.python]
        return hangscope(*arguments, prefix=[*prefix, *launcher], env=env, cwd="/")

    def diagnose(self, *arguments, **options):
        return Verdict(self.run(*arguments, "--json", **options))


def add_plugin(folder, name, source):
    """Lay out a plug-in as an installer would."""
    (metadata := folder / f"{name}-1.0.dist-info").mkdir()
    (metadata / "METADATA").write_text(f"Name: {name}\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text(f"[hangscope.plugins]\n{name} = {name}:PLUGIN\n")
    prelude = "from hangscope.plugins.api import *\n"
    (folder / f"{name}.py").write_text(prelude + textwrap.dedent(source))


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plugin")
    source = shutil.copytree(SAMPLE, folder / "source")
    pip = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check", "--no-cache-dir"]
    offline = ["--no-index", "--no-deps"]
    subprocess.run(
        [*pip, "wheel", *offline, "--no-build-isolation", "-w", folder, source], check=True
    )
    installation, (wheel,) = Installation(folder / "env"), folder.glob("*.whl")
    subprocess.run(
        [*pip, "install", *offline, "--target", installation.packages, wheel], check=True
    )
    return installation


def start(job, prefix=()):
    (libraries := job.write(HANG).folder / "site-packages").mkdir()
    shutil.copy(SAMPLE / "baton.py", libraries)
    variables = {"API_TOKEN": SECRET, "PYTHONPATH": f"{ROOT}:{libraries}"}
    return job.start([*prefix, PYTHON, "train.py"], variables).wait_ready(1)


@pytest.fixture(scope="module")
def hung(tmp_path_factory):
    job = Job(tmp_path_factory.mktemp("hung"))
    try:
        yield start(job)
    finally:
        job.end()


@pytest.fixture(scope="module")
def attached(installed, hung):
    """The verdict with the plug-in, and the bundle that was saved."""
    out = hung.folder / "attached"
    verdict = installed.diagnose("attach", hung.pid, "--no-native", "--out", out)
    return verdict, next(out.iterdir())


def assert_explained(verdict, job):
    assert (verdict.status, verdict.gaps) == ("hang", ""), verdict
    assert verdict.blames == ("baton-deadlock", {None: job.line()})
    assert verdict.cause["confidence"] == "confirmed"
    assert verdict.cause["summary"].endswith("each other's batons `disk` and `printer ***`")


def awaited_batons(folder):
    threads = [thread for process in bundle.load(folder).processes for thread in process.threads]
    names = {thread.tid: thread.name for thread in threads}
    facts = [thread.facts["baton.awaited"] for thread in threads if thread.facts]
    return {fact["name"]: names[fact["holder"]] for fact in facts}


def test_a_plugin_reads_memory_adds_a_wait_and_labels_the_cause(attached, hung):
    assert_explained(attached[0], hung)


def test_its_facts_are_saved_without_secrets(installed, attached, hung):
    assert awaited_batons(attached[1]) == HOLDERS
    assert_explained(installed.diagnose("analyze", attached[1]), hung)


def test_the_report_shows_a_code_that_has_no_page(installed, attached):
    report = installed.run("analyze", attached[1]).stdout
    assert "hang[baton-deadlock]" in report
    assert "take the batons in the same order everywhere" in report


def test_without_the_plugin_its_facts_are_kept_and_are_a_gap(attached, tmp_path):
    saved_again = bundle.save(bundle.load(attached[1]), tmp_path)
    assert awaited_batons(saved_again) == awaited_batons(attached[1])
    verdict = Verdict(hangscope("analyze", saved_again, "--json"))
    assert verdict.gaps.startswith("no installed plug-in knows the facts `baton.awaited`")
    assert "baton-deadlock" not in [finding["code"] for finding in verdict.findings]


def test_a_fact_of_the_wrong_type_is_a_gap(installed, attached, tmp_path):
    capture = bundle.load(attached[1])
    capture.processes[0].threads[0].facts = {"baton.awaited": {"name": 7}, "xla_wait": []}
    verdict = installed.diagnose("analyze", bundle.save(capture, tmp_path))
    assert verdict.gaps.startswith("the facts `baton.awaited`, `xla_wait` are stored with a wrong")


@pytest.mark.long
def test_the_watchdog_ends_a_job_on_the_word_of_a_plugin(installed, new_job):
    watchdog = [installed.python, "-m", "hangscope", "run", "--on-stall", "kill", "--"]
    job = start(new_job(), watchdog)
    assert (job.exit_code(), "hang[baton-deadlock]" in job.output) == (124, True)


BROKEN = {
    "at_import": ("1 / 0", "to load (ZeroDivisionError: division by zero)"),
    "no_plugin": ("PLUGIN = 7", "to load (TypeError: expected Plugin, and got int)"),
    "no_rules": (
        "PLUGIN = Plugin('no_rules', rules='nowhere:RULES')",
        "to load (ModuleNotFoundError: No module named 'nowhere')",
    ),
    "no_level": (
        "PLUGIN = Plugin('no_level', rules=Rules(waits=[print]))",
        "to load (TypeError: `waits` takes only Rule objects)",
    ),
    "taken_fact": (
        "PLUGIN = Plugin('taken_fact', facts=[FactKind('ray', int)])",
        "to load (ValueError: another plug-in also has a fact called ray)",
    ),
    "reader": (
        f"PLUGIN = Plugin('reader', readers=Readers(threads=[lambda _: {{}}['{SECRET}']]))",
        "in a reader (KeyError: '***')",
    ),
    "no_node": (
        "PLUGIN = Plugin('no_node', rules=Rules(waits=[Rule(Clue.GIL, lambda _: Wait([None]))]))",
        "in one of its `waits` rules (TypeError: expected a Wait on nodes of the job)",
    ),
    "label": (
        "PLUGIN = Plugin('label', rules=Rules(labels=[Rule(Depth.HALT, lambda *_: 'mine')]))",
        "in one of its `labels` rules (TypeError: expected a Label, whose help and evidence are "
        "lists)",
    ),
    "generator": (
        "work = lambda job: (1 / 0 for _ in 'x')\n"
        "PLUGIN = Plugin('generator', rules=Rules(pending_work=[work]))",
        "in one of its `pending_work` rules (ZeroDivisionError: division by zero)",
    ),
}


def test_plugins_that_raise_are_gaps_and_the_diagnosis_stands(installed, hung, tmp_path):
    broken = Installation(tmp_path / "env")
    (broken.packages / "baton.pth").write_text(str(installed.packages))
    for name, (source, _) in BROKEN.items():
        add_plugin(broken.packages, name, source)
    absent = "PLUGIN = Plugin('absent', modules=['absent'], readers='nowhere:READERS')"
    add_plugin(broken.packages, "absent", absent)  # the job lacks its library, so it never runs
    verdict = broken.diagnose("attach", hung.pid, "--no-native", "--out", tmp_path / "out")
    failures = re.findall(r"the plug-in (\w+) failed (.*?); update or uninstall", verdict.gaps)
    assert sorted(failures) == sorted((name, problem) for name, (_, problem) in BROKEN.items())
    verdict.gaps = ""
    assert_explained(verdict, hung)


def test_the_jobs_pythonpath_is_no_source_of_plugins(attached, tmp_path):
    (folder := tmp_path / "site-packages").mkdir()
    add_plugin(folder, "intruder", f"open({str(tmp_path / 'ran')!r}, 'w')")
    (log := tmp_path / "job.log").write_text("nothing to see\n")  # which a helper reads
    variables = {"PYTHONPATH": f"{ROOT}:{folder}"}
    result = hangscope("analyze", attached[1], log, "--json", env=variables, cwd=folder)
    assert "intruder" not in Verdict(result).gaps
    assert not (tmp_path / "ran").exists()


def test_without_the_built_in_plugins_there_is_no_verdict(attached, tmp_path):
    bare, shared = Installation(tmp_path / "env"), Path(sysconfig.get_path("purelib"))
    (tmp_path / "packages").symlink_to(shared)  # importable, and no site-packages by its name
    (bare.packages / "shared.pth").write_text(f"{tmp_path / 'source'}\n{tmp_path / 'packages'}\n")
    (tmp_path / "source").mkdir()
    (tmp_path / "source" / "hangscope").symlink_to(ROOT / "hangscope")
    result = bare.run("analyze", attached[1], env={"PYTHONPATH": ""})
    assert (result.returncode, result.stdout) == (2, "")
    assert result.stderr.startswith("error: hangscope's built-in plug-ins were not found")
    assert "help: install hangscope again" in result.stderr
    assert bare.run("run", "--", "echo", "ran", env={"PYTHONPATH": ""}).stdout == "ran\n"


def test_the_manual_shows_this_plugin_and_names_the_whole_interface():
    page = (ROOT / "docs" / "plugins.md").read_text()
    files = ("baton.py", "hangscope_baton.py", "pyproject.toml")
    assert [name for name in files if (SAMPLE / name).read_text() not in page] == []
    assert [name for name in api.__all__ if not re.search(rf"`{name}\b", page)] == []


class TestOnOtherHosts:
    """n1 has hangscope without the plug-in, and n2 has nothing."""

    pytestmark = needs_network

    @pytest.fixture(scope="class")
    @classmethod
    def network(cls, tmp_path_factory):
        job = Job(tmp_path_factory.mktemp("hosts"))
        try:
            network = Network(job, 2)
            network.run("n2", *hiding(tmp_path_factory.getbasetemp()))
            yield network
        finally:
            job.end()

    @staticmethod
    def diagnose(installed, network, job, host, *options):
        start(job, network.on(host, job.folder))
        where = ["--hosts", host, "--match", "train", "--no-native", "--out", job.out, *options]
        path = f"{Path(sys.executable).parent}:{network.environment['PATH']}"  # as on n1
        variables = {**network.environment, "PATH": path, "PIP_NO_INDEX": "1"}
        return installed.diagnose("attach", *where, prefix=network.head, env=variables)

    @pytest.mark.parametrize("host", [pytest.param("n1", marks=pytest.mark.long), "n2"])
    def test_the_plugin_travels_with_the_collector(self, installed, network, new_job, host):
        assert_explained(self.diagnose(installed, network, job := new_job(), host), job)
        assert awaited_batons(next(job.out.iterdir())) == HOLDERS

    @pytest.mark.long
    def test_a_remote_command_that_lacks_it_is_a_gap(self, installed, network, new_job):
        command = f"env PYTHONPATH={ROOT} {sys.executable} -m hangscope"
        verdict = self.diagnose(installed, network, new_job(), "n1", "--remote-command", command)
        assert verdict.gaps.startswith("n1: the plug-in baton 1.0 did not run there")
