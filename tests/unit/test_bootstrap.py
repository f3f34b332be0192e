"""What is sent to a host that lacks hangscope."""

import hashlib
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from hangscope.collectors.bootstrap import packing, receiver
from hangscope.collectors.bootstrap.commands import commands
from hangscope.collectors.bootstrap.wheels import Platform
from hangscope.errors import HangscopeError


@pytest.mark.parametrize(
    ("host", "tag", "fits"),
    [
        ("cp311 x86_64 glibc-2.17", "cp311-cp311-manylinux2014_x86_64", True),
        ("cp311 x86_64 glibc-2.17", "cp311-cp311-manylinux_2_28_x86_64", False),
        ("cp312 x86_64 glibc-2.35", "cp311-cp311-manylinux_2_17_x86_64", False),
        ("cp314t x86_64 glibc-2.35", "cp314-cp314-manylinux_2_17_x86_64", False),
        ("cp311 aarch64 glibc-2.35", "py3-none-manylinux1_x86_64", False),
        ("cp311 aarch64 glibc-2.35", "cp311-cp311-macosx_11_0_arm64", False),
        ("cp311 x86_64 musl", "cp311-cp311-manylinux_2_17_x86_64", False),
        ("cp311 x86_64 musl", "py3-none-any", True),
        ("cp312 x86_64 glibc-2.35", "cp312-abi3-manylinux_2_28_x86_64", True),
        ("cp314 x86_64 glibc-2.35", "cp312-abi3-manylinux_2_28_x86_64", True),
        ("cp311 x86_64 glibc-2.35", "cp312-abi3-manylinux_2_28_x86_64", False),
        ("cp314t x86_64 glibc-2.35", "cp312-abi3-manylinux_2_28_x86_64", False),
    ],
)
def test_which_installed_packages_fit(host, tag, fits):
    assert Platform.parse(f"{host} 00000000").takes(tag) == fits


def test_what_a_host_says_of_itself_never_becomes_a_path():
    with pytest.raises(HangscopeError, match="platform is not known"):
        Platform.parse("cp311 ../../x glibc-2.36 00000000")


def test_the_collector_needs_nothing_but_its_parcel(tmp_path):
    platform = Platform.parse(receiver._platform())
    package = packing.pack(platform, tmp_path, native=False)
    assert (
        package.stem
        == f"{hashlib.sha256(package.read_bytes()).hexdigest()}-{package.stat().st_size}"
    )
    assert packing.pack(platform, tmp_path, native=False) == package
    zipfile.ZipFile(package).extractall(tmp_path / "host")
    modules = "capturing.collector", "collectors.live.unwinder", "plugins.gpu.nvml", "verdict"
    program = "; ".join(f"import hangscope.{module}" for module in modules)
    program = f"import sys; sys.path.append({os.fspath(tmp_path / 'host')!r}); {program}"
    subprocess.run([sys.executable, "-ISc", program], check=True)


def test_the_collector_starts_without_the_engine():
    start = "hangscope.plugins.loading.installed()"
    program = f"import sys, hangscope.capturing.collector; {start}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {"hangscope.analyzers.job", "click", "rich", "elftools", "psutil"} & set(loaded)


def test_its_packages_are_those_of_the_project():
    project = (Path(__file__).parents[2] / "pyproject.toml").read_text()
    for requirement in (*packing.NEEDED, packing.FOR_GPUS, packing.FOR_NATIVE_STACKS):
        assert f'"{requirement}' in project


def test_the_command_suits_any_login_shell():
    assert not {"\n", "!", "'"} & set("".join(commands("word", "hangscope", "python3")[0]))
