"""The hosts that a user names, in an expression such as n[1-64] or in a file."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from pathlib import Path

from ClusterShell.NodeSet import NodeSet

from hangscope.errors import HangscopeError

# ssh would take a leading dash for an option, and a group's name goes to a site's shell command.
_HOST = re.compile(r"\w[\w.@:-]*", re.ASCII)
_EXPRESSION = re.compile(r"[\w.@:,\[\]/!-]+", re.ASCII)
_MOST_HOSTS = 100_000
_HOW = "write hosts as in `n[1-64]`, `a,b,c` or `user@n[01-08]`"


def read_hostfile(path: Path) -> list[str]:
    """Return a file's hosts, one a line, without the `slots=8` or `:8` of MPI and DeepSpeed."""
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or "it is not text"
        raise HangscopeError(f"cannot read {path}: {reason}", "list one host a line") from None
    names = [words[0] for line in lines if (words := line.partition("#")[0].split())]
    if not names:
        raise HangscopeError(f"{path} names no host", "list one host a line")
    return [re.sub(r"^([^:@]+):\d+$", r"\1", name) for name in names]


def expand(expressions: Iterable[str]) -> list[str]:
    hosts: dict[str, None] = {}
    for expression in expressions:
        if not _EXPRESSION.fullmatch(expression):
            raise HangscopeError(f"{expression!r} is no list of hosts", _HOW)
        if any(_size(term) > _MOST_HOSTS for term in re.split(r",(?![^\[]*\])", expression)):
            raise HangscopeError(f"{expression} names over {_MOST_HOSTS:,} hosts", _HOW)
        try:
            hosts.update(dict.fromkeys(NodeSet(expression)))
        except Exception as error:  # its errors have no common base
            raise HangscopeError(f"{expression!r} is no list of hosts ({error})", _HOW) from None
    if odd := next((host for host in hosts if not _HOST.fullmatch(host)), None):
        raise HangscopeError(f"{odd!r} is no host name", _HOW)
    if not hosts:
        raise HangscopeError("the list of hosts is empty", _HOW)
    return list(hosts)


def _size(term: str) -> int:
    return math.prod(
        1 + sum(abs(int(last) - int(first)) for first, last in re.findall(r"(\d+)-(\d+)", ranges))
        for ranges in re.findall(r"\[(.*?)\]", term)
    )
