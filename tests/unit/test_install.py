"""hangscope as users get it: built, installed outside the checkout, and without torch or JAX."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from harness import hangscope, needs
from left_behind import timeouts

from hangscope.collectors.bootstrap import packing
from hangscope.errors import missing_package
from hangscope.version import __version__

ROOT = Path(__file__).parents[2]


def test_the_changelog_begins_with_this_version():
    versions = re.findall(r"^## (.*)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)
    assert (versions[0], len(set(versions))) == (__version__, len(versions))


def test_other_hosts_are_sent_the_packages_that_are_installed_here():
    declared = re.findall(r'^    "([^";]+)', (ROOT / "pyproject.toml").read_text(), re.MULTILINE)
    assert {*packing.NEEDED, packing.FOR_GPUS, packing.FOR_NATIVE_STACKS} <= set(declared)


def output(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, timeout=900, **options)
    assert result.returncode in (0, 1), result.stderr
    return result.stdout


@needs("bash")
@pytest.mark.parametrize(
    ("words", "completed"),
    [("ana", "analyze"), ("explain gil", "gil-held"), ("demo pipe", "pipe-full")],
)
def test_bash_completes(words, completed):
    script = f"""{hangscope("completion", "bash").stdout}
        COMP_WORDS=(hangscope {words}); COMP_CWORD={len(words.split())}
        _hangscope_completion hangscope; echo "${{COMPREPLY[@]}}"
    """
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    assert output("bash", "-c", script, env={**os.environ, "PATH": path}).split() == [completed]


def test_help_loads_none_of_the_heavy_parts():
    imported = hangscope("--help", env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr.split()
    assert "click" in imported
    assert not {"rich", "textual", "msgspec", "psutil", "hangscope.analyzers"} & set(imported)


@pytest.mark.parametrize(
    ("receipt", "command"),
    [
        ("pipx_metadata.json", "pipx inject hangscope ray"),
        ("uv-receipt.toml", f"uv pip install --python {sys.executable} ray"),
        ("pyvenv.cfg", f"{sys.executable} -m pip install ray"),
    ],
    ids=["pipx", "uv", "pip"],
)
def test_a_missing_package_is_added_as_hangscope_was(tmp_path, monkeypatch, receipt, command):
    (tmp_path / receipt).touch()
    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    assert missing_package("ray", "--ray").remedy == f"run `{command}`"


@pytest.mark.long
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installs_and_runs_outside_the_checkout(tmp_path, source):
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "env"], check=True)
    pip, program = tmp_path / "env/bin/pip", tmp_path / "env/bin/hangscope"
    wanted = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        subprocess.run([pip, "wheel", "--no-deps", "-w", tmp_path, ROOT], check=True)
        (wanted,) = tmp_path.glob("*.whl")
    subprocess.run([pip, "install", wanted], check=True)
    assert list(tmp_path.glob("env/lib/*/site-packages/hangscope/py.typed"))
    assert "torch" not in output(pip, "list")
    assert "hang[lock-deadlock]" in output(program, "demo", cwd=tmp_path)
    assert "rank 2" in output(program, "analyze", "-", input=timeouts([0, 1, 3]), cwd=tmp_path)
    assert "# rank-absent" in output(program, "explain", "rank-absent", cwd=tmp_path)
