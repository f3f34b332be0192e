"""A transport starts one command on every host, and carries lines to and from it."""

from __future__ import annotations

import contextlib
import os
import shlex
import shutil
import subprocess
import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from queue import SimpleQueue

from hangscope.collectors.hosts.messages import Scope
from hangscope.errors import HangscopeError

PARTING_SECONDS = 3.0  # for collectors to end by themselves, once their input has
# ssh starts no login shell, so a virtual environment or ~/.local/bin is seldom on its PATH.
_FIND_HANGSCOPE = (
    'for h in "$0" hangscope "$HOME/.local/bin/hangscope"; do '
    'command -v "$h" >/dev/null && exec "$h" "$@"; done; '
    'echo "hangscope: command not found" >&2; exit 127'
)


@dataclass(frozen=True)
class Line:
    host: str
    text: bytes


@dataclass(frozen=True)
class Ended:
    host: str
    code: int | None = None


Event = Line | Ended | HangscopeError


class Transport(ABC):
    """Making one finds the hosts, or raises HangscopeError. No method blocks on a host."""

    timeout = 20.0  # seconds for which a host may be silent, unless the user says otherwise
    access_remedy = ""

    def __init__(self, options: Sequence[str], timeout: float | None) -> None:
        """`options` are the user's, for the program that reaches the hosts."""
        self.options, self.timeout = list(options), timeout or self.timeout
        self.hosts: list[str] = []  # empty where only their answers tell
        self.scope = Scope()
        self.events: SimpleQueue[Event] = SimpleQueue()

    def hangscope(self) -> list[str]:
        """The words that run hangscope on a host: from the same path as here, or from its own."""
        here = shutil.which("hangscope", path=os.path.dirname(sys.executable))
        return ["sh", "-c", _FIND_HANGSCOPE, here or shutil.which("hangscope") or "hangscope"]

    @abstractmethod
    def start(self, command: Sequence[str]) -> None: ...

    @abstractmethod
    def tell(self, lines: bytes) -> None:
        """Write to the command's input on every host."""

    @abstractmethod
    def close(self) -> None:
        """End that input, and then all that was started."""


def users_command(text: str) -> list[str]:
    """--remote-command is the user's own shell line; what we add to it stays arguments."""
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
    """The output of a question to the cluster."""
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
    """Each host takes three pipes."""
    with contextlib.suppress(ImportError, OSError, ValueError):
        import resource

        allowed, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = 1 << 16 if most == resource.RLIM_INFINITY else most
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(allowed, wanted), most))
