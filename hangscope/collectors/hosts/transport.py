"""A transport starts one command on every host, and carries lines to and from it."""

from __future__ import annotations

import contextlib
import os
import shlex
import shutil
import subprocess
import sys
from abc import ABC, abstractmethod
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass
from pathlib import Path
from queue import SimpleQueue

from hangscope.collectors.hosts.messages import Scope
from hangscope.errors import HangscopeError

PARTING_SECONDS = 3.0  # for collectors to end by themselves once their input is closed
COPY_SECONDS = 300.0


@dataclass(frozen=True)
class Line:
    host: str
    text: bytes


@dataclass(frozen=True)
class Ended:
    host: str
    code: int | None = None


@dataclass(frozen=True)
class Gone:
    """The event that a host is not running, according to the cluster."""

    host: str
    fate: str
    remedy: str


Event = Line | Ended | Gone | HangscopeError


class Transport(ABC):
    """A way to run a command on a cluster's hosts. No method but `copy` blocks on a host.

    The constructor finds the hosts, or raises HangscopeError.
    """

    timeout = 20.0  # seconds for which a host may be silent, unless the user says otherwise
    access_remedy = ""
    has_input = True

    def __init__(self, options: Sequence[str], timeout: float | None) -> None:
        """Keep the user's `options` for the program that reaches the hosts, such as ssh."""
        self.options, self.timeout = list(options), timeout or self.timeout
        self.hosts: list[str] = []  # empty where only their answers tell
        self.unheard: set[str] = set()  # parts of the cluster whose hosts are not known yet
        self.scope = Scope()
        self.events: SimpleQueue[Event] = SimpleQueue()
        self.without_shell: list[list[str]] = []  # commands to try in turn where a host has none

    def programs(self) -> tuple[str, str]:
        """Return the hangscope and the Python to try first on a host: our own path and version.

        ssh starts no login shell, so a virtual environment is seldom on its PATH.
        """
        here = shutil.which("hangscope", path=os.path.dirname(sys.executable))
        return here or shutil.which("hangscope") or "hangscope", f"python3.{sys.version_info.minor}"

    @abstractmethod
    def start(self, command: Sequence[str]) -> None: ...

    @abstractmethod
    def tell(self, lines: bytes, hosts: Collection[str] | None = None) -> None:
        """Write to the command's input on these hosts and their audiences, or else on all."""

    def audience(self, host: str) -> Hashable:
        """Return a key that is equal for hosts that share one input, and so get the same orders."""
        return host

    def can_copy(self, hosts: Collection[str]) -> bool:
        """Return whether the cluster has its own way to copy a file to exactly these hosts."""
        return False

    def copy(self, file: Path, folder: str, hosts: Collection[str]) -> bool:
        """Copy `file` into `folder` on the hosts, and return whether that worked.

        Unlike the other methods this blocks, until the copy ends or times out.
        """
        return False

    @abstractmethod
    def close(self) -> None:
        """Close the command's input on all hosts, and then end all that was started."""


def users_command(text: str) -> list[str]:
    """Turn --remote-command, the user's own shell line, into words that take further arguments."""
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise HangscopeError(f"--remote-command cannot be read: {error}") from None
    if not words:
        raise HangscopeError("--remote-command is empty", "give the path of hangscope on the hosts")
    needs_no_shell = shlex.join(words) == text and "=" not in words[0]
    return words if needs_no_shell else ["sh", "-c", f'{text} "$@"', "sh"]


def require(program: str, remedy: str) -> str:
    if not (path := shutil.which(program)):
        raise HangscopeError(f"{program} is not on the PATH", remedy)
    return os.path.abspath(path)


def ask(command: Sequence[str], seconds: float, remedy: str) -> str:
    """Run a cluster's query command and return its output, or raise HangscopeError."""
    try:
        result = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=seconds, check=False
        )
    except subprocess.TimeoutExpired:
        raise HangscopeError(f"{command[0]} gave no answer in {seconds:g} s", remedy) from None
    if result.returncode:
        complaint = result.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise HangscopeError(f"{command[0]} failed: {complaint[:300] or 'no reason given'}", remedy)
    return result.stdout.decode(errors="replace")


def allow_many_files() -> None:
    """Raise the limit on open files, since each host takes three pipes."""
    with contextlib.suppress(ImportError, OSError, ValueError):
        import resource

        allowed, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = 1 << 16 if most == resource.RLIM_INFINITY else most
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(allowed, wanted), most))
