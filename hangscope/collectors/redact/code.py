"""Python source without its comments, and with only those literals that cannot be secrets.

`tokenize` will not do: the job's Python may be newer than ours, and a log quotes single lines.
"""

from __future__ import annotations

import keyword
import re
from functools import lru_cache

from hangscope.collectors.redact.names import MASK, is_secret_name
from hangscope.collectors.redact.prose import mask_prose
from hangscope.collectors.redact.tokens import is_token

_LEXEME = re.compile(
    r"""(?P<prefix>\b[rRbBuUfFtT]{1,2})?(?P<quote>'''|\"\"\"|'|")|\#[^\n]*|[()\[\]{}:]"""
)
_VOCABULARY = re.compile(
    r"(?:(?:nccl|gloo|mpi|xccl|ucc|xla|cpu|cuda|gpu|tpu|xpu|mps|meta)(?::(?:\d+|nccl|gloo)?,?)?){1,4}"
    r"|env://|spawn|fork|forkserver|__main__|utf-?8|ascii|[rwax][bt]?\+?b?|sum|mean|max|min|none|auto"
    r"|train|eval|val|valid|validation|test|data|model|batch|ddp|fsdp|[dtpce]p|pt|np|b?float\d\d"
    r"|(?:\\[nrt]|[^\w\\]){0,3}|\w?"
)
_KEY = re.compile(r"[A-Za-z_]+\d{0,2}(?:[_./ -](?:[A-Za-z_]+\d{0,2}|\d{1,2}))*")
_LONGEST_KEY = 40
_SUBSCRIPTED = re.compile(r"(?:(\w+)|[)\]])\[\s*$")
_VARIABLE_LOOKUP = re.compile(r"(?:environ\.(?:get|pop|setdefault)|getenv)\(\s*$")
_FORMAT = re.compile(r"[<>^=+#,_.\d ]{0,8}[a-zA-Z%]?\}")
_NUMBER = re.compile(r"\b(?:0[xX][\da-fA-F_]+|\d[\d_]*)\b")
_TWO_NAMES = re.compile(r"\b(\w+)\s+(?=(\w+|\{))|[$?`]|://")
_STRING_BEGINS = re.compile(r"(?:^|[(\[{=,:+%]|\b(?:return|yield|in|else))\s*\w{0,2}$")
_DEEPEST = 20


def mask_file(source: str) -> list[str]:
    """Return the masked lines. Each line of a multi-line string becomes a whole literal."""
    scanner = _Scanner(source)
    scanner.code(0)
    return "".join(scanner.kept).split("\n")


@lru_cache(maxsize=4096)
def mask_line(line: str) -> str:
    """Mask a line seen alone, which may lie within a longer string or not be code at all."""
    for quote in ('"""', "'''"):
        before, found, _ = line.partition(quote)
        if found and line.count(quote) % 2 and not _STRING_BEGINS.search(before):
            line = quote + line
    masked = mask_file(line)[0].rstrip()
    is_secret = any(map(is_secret_name, re.findall(r"\w+", re.sub(r"\bpass$", "", masked))))
    masked = _NUMBER.sub(lambda n: MASK if len(n[0]) > (3 if is_secret else 18) else n[0], masked)
    return masked if _is_code(masked) else mask_prose(masked)


def _is_code(line: str) -> bool:
    return all(
        any(keyword.iskeyword(w) or keyword.issoftkeyword(w) for w in found.groups(""))
        for found in _TWO_NAMES.finditer(line)
    )


class _Scanner:
    def __init__(self, source: str) -> None:
        self.kept: list[str] = []
        self._source, self._at = source, 0

    def code(self, depth: int) -> None:
        """Scan code to the end of the source, or of the f-string's field if `depth` is over 0."""
        source, brackets = self._source, list[str]()
        while found := _LEXEME.search(source, self._at):
            self.kept.append(source[self._at : found.start()])
            self._at, lexeme = found.end(), found[0]
            if found["quote"]:
                self._literal(found, brackets[-1] if brackets else "", depth)
            elif depth and not brackets and lexeme in ":}":
                self._end_field(lexeme)
                return
            elif lexeme[0] != "#":
                self.kept.append(lexeme)
                if lexeme in "([{":
                    brackets.append(lexeme)
                elif lexeme != ":" and brackets:
                    brackets.pop()
        self.kept.append(source[self._at :])
        self._at = len(source)

    def _end_field(self, lexeme: str) -> None:
        if lexeme == ":" and (spec := _FORMAT.match(self._source, self._at)):
            self.kept.append(f":{spec[0]}")
            self._at = spec.end()
        else:
            self.kept.append("}")  # any other format is read as more of the string

    def _literal(self, start: re.Match[str], bracket: str, depth: int) -> None:
        source, quote = self._source, start["quote"]
        has_fields = not {*(start["prefix"] or "")}.isdisjoint("fFtT") and depth < _DEEPEST
        self.kept.append(start[0])
        while True:
            text = _text(quote, has_fields).match(source, self._at)
            assert text  # it may be empty
            self._at = text.end()
            is_closed = source.startswith(quote, self._at)
            is_whole = is_closed and text.start() == start.end()
            is_common = _VOCABULARY.fullmatch(text[0]) and "\n" not in text[0]
            if is_common or (is_whole and self._is_key(text[0], start, bracket)):
                self.kept.append(text[0])
            else:
                lines = (MASK if line else "" for line in text[0].split("\n"))
                self.kept.append(f"{quote}\n{start[0]}".join(lines))
            if not (has_fields and source.startswith("{", self._at)):
                break
            self.kept.append("{")
            self._at += 1
            self.code(depth + 1)
        self.kept.append(quote)
        self._at += len(quote) * is_closed

    def _is_key(self, text: str, start: re.Match[str], bracket: str) -> bool:
        """Return whether a literal is a plain-word key of a subscript, dict or environment."""
        if len(text) > _LONGEST_KEY or not _KEY.fullmatch(text) or is_token(text):
            return False
        before = self._source[max(start.start() - 40, 0) : start.start()]
        after = self._source[self._at + len(start["quote"]) : self._at + 40].lstrip()
        if (owner := _SUBSCRIPTED.search(before)) and after.startswith("]"):
            return not keyword.iskeyword(owner[1] or "")
        if _VARIABLE_LOOKUP.search(before):
            return True
        is_entry = not before.strip() or (bracket == "{" and before.rstrip()[-1] in "{,")
        return is_entry and bool(re.match(r":\s*\S", after)) and not re.search(r"\d", text)


@lru_cache
def _text(quote: str, has_fields: bool) -> re.Pattern[str]:
    """Return a pattern for a literal's characters, up to its end or its next f-string field."""
    mark, newline = quote[0], "" if len(quote) == 3 else r"\n"
    lone_mark = f"|{mark}(?!{mark}{mark})" if len(quote) == 3 else ""
    if has_fields:
        return re.compile(
            rf"(?:[^{mark}{newline}\\{{]+|\\N\{{[^}}\n]*\}}|\\[^{{]?|\{{\{{{lone_mark})*", re.DOTALL
        )
    return re.compile(rf"(?:[^{mark}{newline}\\]+|\\.?{lone_mark})*", re.DOTALL)
