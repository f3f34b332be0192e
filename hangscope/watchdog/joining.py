"""Finding the job's supervisor from inside the job, or starting one for all its ranks here."""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import json
import os
import subprocess
import sys
import time

from hangscope.isolation import python_command
from hangscope.watchdog import address
from hangscope.watchdog.agent import agent

_LOCK_SECONDS = 10.0
# The shell leaves at once, so the supervisor is no child for the job's `os.wait` to find.
_DETACH = '"$@" </dev/null >/dev/null & echo $!'


def join(settings: dict[str, object]) -> None:
    """Connect this process to its job's supervisor, starting one if needed. Raises OSError."""
    for _ in range(3):  # a supervisor that is leaving takes its folder along
        for folder in address.socket_folders(_job_name()):
            with contextlib.suppress(FileNotFoundError):
                return _join_in(folder, settings)
    raise OSError("no temporary folder is writable")


def _job_name() -> str:
    """Return a name that all ranks of this job on this host share, and no other process has."""
    variables = os.environ
    multiprocessing = sys.modules.get("multiprocessing")
    parent = multiprocessing.parent_process() if multiprocessing else None
    key: object = os.getpid()
    if parent:
        key = parent.pid
    elif "RANK" in variables and "MASTER_PORT" in variables:
        key = variables.get("MASTER_ADDR"), variables["MASTER_PORT"]
    elif "PMIX_NAMESPACE" in variables:
        key = variables["PMIX_NAMESPACE"]
    elif int(variables.get("SLURM_STEP_NUM_TASKS", 0)) > 1:
        key = variables.get("SLURM_JOB_ID"), variables.get("SLURM_STEP_ID")
    place = [os.readlink(f"/proc/self/ns/{kind}") for kind in ("net", "pid")]
    return hashlib.sha256(repr((key, place)).encode()).hexdigest()[:12]


def _join_in(folder: str, settings: dict[str, object]) -> None:
    lock = os.open(folder, os.O_RDONLY)
    try:
        _lock(lock)
        record = os.path.join(folder, "supervisor")
        with contextlib.suppress(FileNotFoundError), open(record) as file:
            os.environ[agent.CHANNEL_VARIABLE] = file.read()
        if not agent.install():
            os.environ[agent.CHANNEL_VARIABLE] = _start(folder, settings)
            with open(record, "w") as file:
                file.write(os.environ[agent.CHANNEL_VARIABLE])
            if not agent.install():
                raise OSError("its supervisor did not start")
        agent.note(kind="timeout", seconds=settings["timeout"])
    finally:
        os.close(lock)


def _lock(descriptor: int) -> None:
    deadline = time.monotonic() + _LOCK_SECONDS
    while True:
        try:
            return fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.01)


def _start(folder: str, settings: dict[str, object]) -> str:
    # Without the job's rank it cannot be taken for a part of the job.
    rank_variables = ("RANK", "LOCAL_RANK", "OMPI_", "PMI", "SLURM_PROCID", "HANGSCOPE_CHANNEL")
    environment = {k: v for k, v in os.environ.items() if not k.startswith(rank_variables)}
    with address.listen(folder) as listener:
        supervisor = "hangscope.watchdog.detached"
        command = python_command(supervisor, json.dumps(settings), listener.fileno())
        started = subprocess.run(
            ["/bin/sh", "-c", _DETACH, "sh", *command],
            stdout=subprocess.PIPE,
            env=environment,
            pass_fds=[listener.fileno()],
            start_new_session=True,
            check=False,
        )
    return f"{int(started.stdout or 0)}:{address.socket_path(folder)}"
