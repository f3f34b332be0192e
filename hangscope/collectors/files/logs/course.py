"""What any log shows, whatever wrote it: times, steps, last lines and signs of trouble."""

from __future__ import annotations

import re
from collections.abc import Container, Iterator, Sequence
from functools import lru_cache

from msgspec.structs import replace

from hangscope.collectors.files.logs.notes import NOBODY, Line, Note, Speaker

NEEDLES = ("imed out", "eadlock")
KINDS = ("trouble", "stall", "last", "advance", "resumed")

_LONGEST_TEXT = 300
_CLOCK = re.compile(
    r"(?:(?:\d{4}-)?(\d\d)[-/](\d\d)(?:/\d{2,4})?[T _-]+|\b[IWEF](\d\d?)(\d\d) )?"
    r"(?<![\d:<\[])\[?(\d\d:\d\d:\d\d)"
)
_STEP = re.compile(
    r"(?i)\b(?:global[_ ]step|step|iter(?:ation)?|batch|(epoch))s?['\"]?[\s:=#\[]+(\d+)"
)
_STALL = re.compile(
    r"(?i)timed?[ -]out\b(?<!time-out)(?! (?:is|of|to|=))|\bthe wait .{0,80}times out"
    r"|timeouterror|deadline[ _]exceeded|deadlock"
    r"|\b(?:(?:is|are|be|got|seems?|appears?) (?:stuck|stalled|hung|unresponsive)|not responding)"
    r"|\b(?:hang|stall) detected|\bdetected a (?:hang|stall)"
    r"|timeout (?:expired|exceeded|reached|detected|waiting|after|while|occurred)|still waiting"
    r"|\b(?:job|training|run|rank \d+|worker) (?:has )?(?:stalled|hung|stuck)\b"
    r"|\b(?:stalled|stuck|hung|hanging|no (?:\w+ )?(?:progress|output|response)) (?:for|since|in) "
    r"(?:the (?:last|past) |over |more than )?[\d.]+ ?(?:[smh]\b|sec|min|hour)"
    r"|waiting .{0,80}?for (?:more than|over) \d"
    r"|(?:missed|missing|lost|no|not (?:get|receive)d?) (?:\w+ )?heartbeats?"
    r"(?:$|[.,:]| (?:from|for|in|since|rec))"
)
_ERROR = re.compile(
    r"\b(?:ERROR|FATAL|CRITICAL)\b|^\[?[EF]\d{3,4} |\w(?:Error|Exception):|(?i:\berror:)"
    r"|(?i:\b(?:stuck|stalled|hanging|hangs|hung)\b)"  # words that mere prose has too
)
# As a logger's format gives it, near the start: `[Rank 3]`, `| rank 3 |`, `rank=3`, `"rank": 3`.
_RANK_TAG = re.compile(
    r"""(?i)(?:^|[\[(|,] ?|(?<=\d) | - |(?:INFO|DEBUG|WARNING|ERROR)[\]:]? ?|"| (?=rank=))"""
    r"""(?:(?:(?:global|gpu|world)[_ ])?rank"?[ _=:-]{0,2}|r)(\d{1,6})\b"""
)
_OTHER_WORK = re.compile(r"(?i)\b(?:eval|validat|saved|done\b|finished|completed|processed)")
_TAG_REACH = 100
_QUOTED = re.compile(r'^\s*(File "|raise |\^|frame #|#\d)|cu(FFT|DNN|BLAS) factory')
_HEDGE = re.compile(r"(?i)\b(may|might|can|could(?! not)|would|will|avoid|prevent)\b|potential")


def clock_of(line: Line) -> dict[str, str]:
    """Return the line's time as a `clock` field, such as `12-30 09:14:07`. The day is optional."""
    if not (found := _CLOCK.search(f"{line.head} {line.text[:150]}")):
        return {}
    month, day = found[1] or found[3], found[2] or found[4]
    return {"clock": f"{int(month):02}-{day} {found[5]}" if month else found[5]}


@lru_cache(maxsize=1 << 14)
def _complaint(text: str) -> str | None:
    for kind, pattern in (("stall", _STALL), ("trouble", _ERROR)):
        if found := pattern.search(text):
            is_hedged = _HEDGE.search(text, 0, found.end()) is not None
            return None if is_hedged or _QUOTED.search(text) else kind
    return None


def _with_tagged_ranks(lines: Sequence[Line]) -> Sequence[Line]:
    """Give lines the ranks in the program's own tags, such as `[Rank 3]`.

    The tags count only if they name at least three ranks, and every rank from 0 to the highest.
    """
    tags = {
        index: int(tag[1])
        for index, line in enumerate(lines)
        if line.speaker.rank is None and not line.text.startswith("NCCL")
        if (tag := _RANK_TAG.search(line.text, 0, _TAG_REACH))
    }
    if len(ranks := set(tags.values())) < 3 or max(ranks) >= len(ranks):
        return lines
    return [
        replace(line, speaker=line.speaker._replace(rank=tags[index])) if index in tags else line
        for index, line in enumerate(lines)
    ]


def _note(kind: str, line: Line, **fields: str) -> Note:
    text = line.text.strip()[:_LONGEST_TEXT]
    return Note(kind, text, line.number, line.speaker, clock_of(line) | fields)


def complaints(lines: Sequence[Line], understood: Container[int]) -> Iterator[Note]:
    """Yield a "stall" or "trouble" note for each line, not yet `understood`, that reads as one."""
    for line in lines:
        if line.number not in understood and (kind := _complaint(line.text)):
            yield _note(kind, line)


def resumption(lines: Sequence[Line], notes: Sequence[Note]) -> Iterator[Note]:
    """Yield a "resumed" note if a step follows the last stall or traceback: the job got over it."""
    last = max((note.line for note in notes if note.kind in ("stall", "traceback")), default=None)
    for line in reversed(lines) if last is not None else ():
        if line.number <= (last or 0):
            return
        if _STEP.search(line.text) and not (_complaint(line.text) or line.text.startswith(" ")):
            yield _note("resumed", line)
            return


def last_words(lines: Sequence[Line]) -> Iterator[Note]:
    """Yield notes for the last two steps, and for each speaker's last line.

    The caller passes the lines before the first complaint.
    """
    latest: dict[Speaker, Line] = {}
    steps: dict[tuple[str, ...], Line] = {}
    later: dict[str, str] = {}  # the time of any other work logged after the last step
    for line in reversed(_with_tagged_ranks(lines)):
        if line.speaker != NOBODY and not line.text.startswith("NCCL INFO"):
            latest.setdefault(line.speaker, line)
        if not (steps or later) and _OTHER_WORK.search(line.text) and (when := clock_of(line)):
            later = {"worked_until": when["clock"]}
        if len(steps) < 2 and (position := _position(line)):
            steps.setdefault(tuple(position.values()), line)
    yield from (_note("advance", line, **_position(line), **later) for line in steps.values())
    yield from (_note("last", line, **_position(line)) for line in latest.values())


def _position(line: Line) -> dict[str, str]:
    """Return the `step` and `epoch` that a line names. An epoch alone is returned as the step."""
    found = {bool(is_epoch): number[:12] for is_epoch, number in _STEP.findall(line.text)[::-1]}
    return dict(zip(("step", "epoch"), (found[key] for key in sorted(found)), strict=False))
