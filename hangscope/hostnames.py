"""Many host names in few words."""

from __future__ import annotations

import re
from collections.abc import Iterable

_NUMBERED = re.compile(r"(.*?)(\d{1,9})(\D*)", re.ASCII | re.DOTALL)
_PLAIN = re.compile(r"(?!.*\d{7})[a-zA-Z][\w.-]*", re.ASCII)  # neither an address nor an expression


def fold(names: Iterable[str], width: int = 40) -> str:
    """Fold host names, as in `login, n[1-3,7]`. A list longer than `width` is cut and counted."""
    from ClusterShell.NodeSet import RESOLVER_NOGROUP, NodeSet  # few reports need it

    distinct = sorted(set(names), key=order)
    plain = NodeSet.fromlist(filter(_PLAIN.fullmatch, distinct), resolver=RESOLVER_NOGROUP)
    others = [name for name in distinct if not _PLAIN.fullmatch(name)]
    text = ", ".join(filter(None, [re.sub(r",(?![^\[]*\])", ", ", str(plain)), *others]))
    if len(text) <= width or len(distinct) < 3:
        return text
    return f"{distinct[0]} and {len(distinct) - 1} more hosts"


def order(name: str) -> tuple[str, str, int]:
    """A key that sorts n9 before n10."""
    found = _NUMBERED.fullmatch(name)
    return (found[1], found[3], int(found[2])) if found else (name, "", -1)
