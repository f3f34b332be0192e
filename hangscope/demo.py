"""Starting one of the bundled scenarios as a real job, and ending it again."""

from __future__ import annotations

import ast
import contextlib
import ctypes
import importlib.util
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from importlib import resources
from pathlib import Path

from hangscope.errors import HangscopeError, missing_package

_START_SECONDS = 180
_PR_SET_PDEATHSIG = 1
# Where ptrace is limited to ancestors, py-spy is no ancestor of the job; so the job admits
# hangscope and its helpers (PR_SET_PTRACER).
_ADMIT = "import ctypes; ctypes.CDLL(None).prctl(0x59616D61, ctypes.c_ulong({pid}), 0, 0, 0)\n"


def scenario_source(name: str) -> str:
    return (
        resources.files("hangscope.scenarios").joinpath(f"{name.replace('-', '_')}.py").read_text()
    )


def scenarios() -> dict[str, str]:
    """Return each scenario's description, by its name."""
    files = resources.files("hangscope.scenarios").iterdir()
    names = sorted(f.name[:-3].replace("_", "-") for f in files if f.name.endswith(".py"))
    return {
        name: ast.get_docstring(ast.parse(scenario_source(name))) or ""
        for name in names
        if not name.startswith("-")
    }


def default_scenario() -> str:
    return "mismatch" if importlib.util.find_spec("torch") else "lock-deadlock"


@contextlib.contextmanager
def running(scenario: str, ranks: int = 3) -> Iterator[int]:
    """Run a scenario, and yield its launcher's pid once every rank has said that it is ready."""
    if scenario not in scenarios():
        raise HangscopeError(f"no scenario is called {scenario}", f"try {', '.join(scenarios())}")
    source = scenario_source(scenario)
    for package in ("torch", "jax", "ray"):
        if f"import {package}" in source and not importlib.util.find_spec(package):
            raise missing_package(package, "this scenario")
    is_distributed = "import torch" in source
    with tempfile.TemporaryDirectory(prefix="demo-") as name:
        folder = Path(name)
        # A copy, so that it counts as the user's code and not as an installed package's.
        (folder / "train.py").write_text(source)
        (folder / "sitecustomize.py").write_text(_ADMIT.format(pid=os.getpid()))
        launcher = _start(folder, _torchrun(ranks) if is_distributed else [])
        try:
            _await_ready(launcher, folder / "log", ranks if is_distributed else 1)
            yield launcher.pid
        finally:
            _end(launcher)


def _torchrun(ranks: int) -> list[str]:
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *rendezvous]


def _start(folder: Path, launcher: list[str]) -> subprocess.Popen[bytes]:
    search_path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    prctl = ctypes.CDLL(None).prctl
    with open(folder / "log", "wb") as log:
        return subprocess.Popen(
            [sys.executable, *launcher, "train.py"],
            cwd=folder,
            env={
                **os.environ,
                "PYTHONPATH": search_path,
                "GLOO_SOCKET_IFNAME": "lo",
                "TMPDIR": str(folder),
                "RAY_TMPDIR": str(folder),
            },
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            start_new_session=True,
            # torchrun ends its ranks on SIGTERM, should hangscope be killed outright.
            preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGTERM),
        )


def _await_ready(launcher: subprocess.Popen[bytes], log: Path, ranks: int) -> None:
    deadline = time.monotonic() + _START_SECONDS
    while (output := log.read_text(errors="replace")).count("is ready") < ranks:
        if launcher.poll() is not None or time.monotonic() > deadline:
            errors = [row for row in output.splitlines() if "Error" in row] or ["no error logged"]
            raise HangscopeError(
                f"the demo job did not start: {errors[0][:200]}",
                "check that `python -m torch.distributed.run --help` works",
            )
        time.sleep(0.1)
    time.sleep(0.5)  # from saying so to reaching the hang


def _end(launcher: subprocess.Popen[bytes]) -> None:
    import psutil

    with contextlib.suppress(psutil.Error):
        root = psutil.Process(launcher.pid)
        root.suspend()  # so that it starts no more
        for process in root.children(recursive=True):
            with contextlib.suppress(psutil.Error):
                process.kill()
    launcher.kill()
    launcher.communicate()
