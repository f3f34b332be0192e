"""Timeouts of no particular library, and timers that dump the stacks of a program."""

from __future__ import annotations

import re

from hangscope.analyzers.meanings import Meaning, Weight
from hangscope.forms import Form

_PASSED = r"""(?<!['"`_])time[ds]?[ -]?out(?!['"`=_]| must| should)"""  # and not a setting's name
TIMEOUT = re.compile(rf"(?i){_PASSED}|deadline[ _]exceeded")
# Whatever library says so, a rank that gave up on these gave up on other ranks.
_OTHERS = (
    r"[nhrx]ccl|oneccl|deep_?ep|shmem|\bmpi|\buc[cx]|horovod|barrier|collective|rendezvous"
    r"|all[_ -]?(reduce|gather|to[_ -]?all)|\b(for|from|remote|other|all) (ranks?|peers?)\b"
)
PEER_ERROR = re.compile(rf"(?is)^(?=.*{_PASSED})(?=.*({_OTHERS}))")

FORMS = [
    Form("alarm", "+ Timeout +", r"\+{3} Timeout \+{3}", lines=1),  # pytest-timeout
    Form("alarm", "Failed: Timeout", r"Failed: Timeout (?:\(?>(?P<seconds>\d+))", lines=1),
    Form("alarm", "Timeout (", r"^Timeout \(\d+:\d\d:\d\d[\d.]*\)!", lines=1),  # faulthandler
    Form("kernel gave up", "DeepEP ", r"DeepEP [\w\s()-]{0,60}?timeout", lines=1),
    Form("kernel gave up", "SymmetricMemory::", r"rank \d+ failed to \w+ signal", lines=1),
]
MEANINGS = [
    Meaning(
        "kernel gave up",
        Weight.TIMEOUT,
        "collective-stalled",
        "hang",
        "possible",
        "a GPU kernel gave up waiting for other ranks",
        "look for a rank that was busy elsewhere, as in compiling; if none was, check the fabric",
    ),
]
