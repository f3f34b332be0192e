"""Why a host gave no part, from what its transport said."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from hangscope import hostnames
from hangscope.collectors.redact import Redactor
from hangscope.model.capture import Gap, HostFailure

_PROVIDE = "correct --remote-command, or leave it out to have the collector sent"
_SAME_VERSION = "leave out --remote-command, to have this version sent"
_NEWER_PYTHON = "put Python 3.10 or later on its PATH, or name its hangscope with --remote-command"
_CHECK_HOST = "check that it is up, or allow more time with --host-timeout"
# As OpenSSH, Slurm, kubectl, container runtimes and shells put it.
_UNREACHABLE = re.compile(
    r"no route to host|network is unreachable|connection timed out|timed out during banner exchange"
    r"|communication connection failure|socket timed out|i/o timeout|not responding"
    r"|required node not available|the node is dead|the pod is unknown",
    re.IGNORECASE,
)
_REFUSED = re.compile(
    r"connection refused|permission denied \(.*?\)|host key verification failed|forbidden"
    r"|could not resolve hostname|connection (closed|reset)|access/permission denied",
    re.IGNORECASE,
)
_MISSING = re.compile(
    r"No module named '?hangscope|executable file not found|execve\(\).*No such file"
    r"|FileNotFoundError|hangscope: (command )?not found"
)
_NO_PYTHON = "hangscope: no Python will do"
_OLD_PYTHON = re.compile(r"hangscope: (Python [\d.]+) is too old")
_TOO_OLD = re.compile(r"No such option:? '?--serve")
# Lines that kubectl and srun print after the one that gives the reason.
_EPILOGUE = re.compile(r"command terminated with exit code|srun: error: .*: task \d+: ")
_NOT_FOUND = 127


@dataclass(frozen=True)
class Failure:
    kind: HostFailure
    problem: str
    remedy: str


def explain(host: str, said: Sequence[str], code: int | None, access_remedy: str) -> Failure:
    """Explain why a host's command ended, from its last lines, which may begin with a banner."""
    lines = [line for line in said if not _EPILOGUE.match(line)] or list(said)
    old = [found[1] for found in map(_OLD_PYTHON.search, lines) if found]
    if old or _NO_PYTHON in lines:
        problem = f"its {old[-1]} is too old for the collector" if old else "no Python was found"
        return Failure("refused", problem, _NEWER_PYTHON)
    if code == _NOT_FOUND or any(map(_MISSING.search, lines)):
        return Failure("refused", "hangscope was not found", _PROVIDE)
    if any(map(_TOO_OLD.search, lines)):
        return Failure("refused", "its hangscope is too old", _SAME_VERSION)
    if known := _known(lines, access_remedy):
        return known
    # The host's name is taken out, so that hosts that failed alike share a gap.
    last = re.sub(rf"(?<![\w.-]){re.escape(host)}(?![\w-])", "it", lines[-1]) if lines else ""
    last = Redactor().text(last)[:160]
    ending = "the collector ended early" + (f", with code {code}" if code else "")
    return Failure("refused", last or ending, access_remedy)


def silence(said: Sequence[str], seconds: float, access_remedy: str) -> Failure:
    """Explain a host whose command still runs but gives no answer, as when gcloud retries."""
    waited = Failure("unreachable", f"no answer in {seconds:g} s", _CHECK_HOST)
    return _known(said, access_remedy) or waited


def other_version(detail: str) -> Failure:
    return Failure("refused", detail, f"attach again; if it recurs, {_SAME_VERSION}")


def _known(lines: Sequence[str], access_remedy: str) -> Failure | None:
    for line in reversed(lines[-4:]):
        if found := _UNREACHABLE.search(line):
            return Failure("unreachable", found[0].lower(), _CHECK_HOST)
        if found := _REFUSED.search(line):
            return Failure("refused", found[0].lower(), access_remedy)
    return None


def gaps(failures: Mapping[str, Failure]) -> dict[str, Gap]:
    """Return one gap for each set of hosts that failed alike, keyed by the first of them."""
    alike: dict[Failure, list[str]] = defaultdict(list)
    for host in sorted(failures, key=hostnames.order):
        alike[failures[host]].append(host)
    return {
        hosts[0]: Gap(f"{hostnames.fold(hosts, 200)}: {failure.problem}", failure.remedy)
        for failure, hosts in alike.items()
    }
