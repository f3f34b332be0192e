"""Captions that say whose a pasted stack is: `rank 3`, `ranks 1-7`, `all other ranks`."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from hangscope.collectors.files.logs.notes import Note, Speaker
from hangscope.model.ranks import RankSet

_OTHERS = "others"
_LONGEST, _MOST_COPIES = 80, 1024
_RANK = r"(?i)(?<![a-z])(?<!local[_ -])(?<!node[_ -])rank"
_ONE = re.compile(rf"{_RANK}[ _=:#-]*(\d{{1,6}})\b")
_SEVERAL = re.compile(rf"{_RANK}s[ :\[]*(\d{{1,6}}(?:(?: ?[-,~] ?|,? and | to )\d{{1,6}})+)\b")
_REST = re.compile(r"(?i)\b(?:other|remaining|rest of the) (?:\d+ )?ranks?\b(?! ?\d)")


def ranks_in(text: str) -> str:
    """Return the ranks that a caption names, as `3`, `1-7,9` or `others`; empty for other text."""
    if len(text) >= _LONGEST:
        return ""
    several = [
        re.sub(r",? and ", ",", re.sub(r" to |~", "-", ranks)).replace(" ", "")
        for ranks in _SEVERAL.findall(text)
    ]
    found = [*_ONE.findall(text), *several] or [_OTHERS] * len(_REST.findall(text))
    return found[0] if len(found) == 1 else ""


def for_each_rank(notes: Sequence[Note]) -> Iterator[Note]:
    """Yield the notes, with a copy of a captioned stack for each rank that its caption names."""
    captions = [note.fields.pop("caption", "") for note in notes]
    named = RankSet(rank for caption in set(captions) for rank in _listed(caption))
    # Ranks count from 0, so these are certain to be among the others.
    others = RankSet.span(0, named.stop) - named or RankSet([named.stop] if named else [])
    for note, caption in zip(notes, captions, strict=True):
        ranks = others if caption == _OTHERS else _listed(caption)
        if not 0 < len(ranks) <= _MOST_COPIES or note.speaker.rank is not None:
            yield note
            continue
        # A shared stack's pid belongs to only one of its ranks, so it is dropped.
        is_shared = caption == _OTHERS or len(ranks) > 1
        fields = {k: v for k, v in note.fields.items() if not (is_shared and k == "pid")}
        for rank in ranks:
            yield replace(note, speaker=note.speaker.over(Speaker(rank)), fields=dict(fields))


def _listed(caption: str) -> RankSet:
    with contextlib.suppress(ValueError):
        if len(ranks := RankSet.parse(caption)) <= _MOST_COPIES:
            return ranks
    return RankSet()
