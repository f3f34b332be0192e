"""Telling words, numbers, hosts and identifiers from keys and passwords, by their shape alone."""

from __future__ import annotations

import re
from functools import lru_cache
from itertools import pairwise

# For each letter, those that follow it in 95% of the letter pairs in the words of Python's
# standard library, torch and JAX. Random text hits such a pair three times in ten.
_FOLLOWERS = (
    "a:bcdfgiklmnprstuvxy b:aeilorsu c:acehiklorstu d:adeilorsu e:abcdefgilmnopqrstvwx"
    " f:aefilortuy g:aeghilnorsu h:aeiortu i:abcdefglmnoprstvxz k:eis l:adeilostuy m:abeimopsu"
    " n:acdefgiklnopstuv o:abcdfgiklmnoprstuvw p:aehiloprstuy q:u r:acdefgiklmnoprstuvy"
    " s:acehiklmopstuy t:acehilmoprstuy u:abcdefgilmnprst v:aei w:aeinor x:eipt y:imnpst z:ae"
)
_COMMON_PAIRS = frozenset(entry[0] + last for entry in _FOLLOWERS.split() for last in entry[2:])

# Issuers mark their keys, so that scanners can find them.
ISSUED = re.compile(
    r"(?<![A-Za-z\d])(?:(?:hf_|[sprw]k[-_]|gh[opsur]_|github_pat_|glpat-|xox[a-z]-|xapp-|npm_|pypi-"
    r"|gsk_|nvapi-|hvs\.|SG\.|ya\d\d\.|whsec_|wandb_v\d_|dapi)(?=[\w.-]*[A-Z\d])[\w.-]{12,}"
    r"|(?:AKIA|ASIA)[A-Z\d]{12,}|AIza[\w-]{20,}|eyJ[\w=-]{8,}(?:\.[\w=-]*)*)",
    re.ASCII,
)
_UUID = re.compile(r"(?i)(?<!GPU-)(?<!MIG-)[\da-f]{8}(?:-[\da-f]{4}){3}-[\da-f]{12}")
_HARMLESS = re.compile(
    r"(?:GPU|MIG)-[\da-f-]{36}|\b0x[\da-fA-F]{1,16}\b"
    r"|(?<![A-Za-z])(?i:(?:f|fp|float)?\d?_?e\dm\d[a-z\d]{0,7}|jax2tf)\b"
    r"|-[b-df-hj-np-tv-xz24-9]{8,10}-[b-df-hj-np-tv-xz24-9]{5}\b"  # the end of a pod's name
)
_RUN = re.compile(r"[A-Za-z\d]+", re.ASCII)
_HEX = re.compile(r"[\da-f]+|[\dA-F]+")
# A number with its unit, a time, and a host or an interface that is named after its place.
_NUMBERED = re.compile(r"\d+(?:[a-z]{1,7}|[KMGT]i?B|T\d+Z?)?|[a-z]+(?:\d+(?:[a-z]|np))+\d*")
# As people make up passwords: Summer2024, Passw0rd, p4ssw0rd.
_MADE_UP = re.compile(
    r"^[A-Z][A-Za-z]{3,}(?!(?:128|256|512)$)\d{3,}$|[A-Z].*\d[a-z]{2}|[a-z]\d[a-z]{2,}\d[a-z]"
)
_SAYS_SO = re.compile(r"(?i)(?=.*\d).*(?:secret|passw|token(?!s|iz))")
_SYMBOL = re.compile(r"[!@#$%^&*]")
_WITH_SYMBOL = re.compile(
    r"[\w.-]+@[a-z\d.-]+|[a-zA-Z_.-]+#\d+|[\d.]+\w{0,3}[!%*][\w.]*|\$[A-Z_]+/.*"
)
_SHORTEST, _SHORTEST_HASH = 6, 16
_LONGEST_NUMBER = 20  # of 64 bits


@lru_cache(maxsize=16384)
def is_token(word: str) -> bool:
    """Return whether a word, without spaces, quotes or brackets, looks like a key or password."""
    if len(word) < _SHORTEST:
        return False
    if ISSUED.search(word) or _UUID.search(word) or _SAYS_SO.match(word):
        return True
    if _has_symbols_as_a_password(word):
        return True
    runs = _RUN.findall(_HARMLESS.sub(" ", word))
    return any(map(_is_odd_run, runs)) or is_random("".join(runs), runs)


def is_random(text: str, runs: list[str] | None = None) -> bool:
    """Return whether text is long, in mixed case, and unlike any language.

    It is judged as a whole, since punctuation may have cut it into short `runs`.
    """
    is_mixed = text != text.lower() and text != text.upper()
    return len(text) >= _SHORTEST_HASH and is_mixed and _oddness(runs or _RUN.findall(text)) >= 0.55


def _has_symbols_as_a_password(word: str) -> bool:
    word = word.replace("***", " ")
    if not _SYMBOL.search(word) or _WITH_SYMBOL.fullmatch(word) or " " in word:
        return False
    has_both = re.search(r"\d", word) and re.search(r"[A-Za-z]{2}", word)
    return bool(has_both or re.search(r"[A-Za-z][!@#$%^&]+[A-Za-z]", word))


def _is_odd_run(run: str) -> bool:
    if len(run) < _SHORTEST or run.isdecimal():
        return len(run) > _LONGEST_NUMBER
    if _HEX.fullmatch(run):
        return len(run) >= _SHORTEST_HASH
    if len(run) < _SHORTEST_HASH and _NUMBERED.fullmatch(run):
        return False
    enough = 0.8 if len(run) < 8 else 0.55 if len(run) < _SHORTEST_HASH else 0.45
    return _MADE_UP.search(run) is not None or _oddness([run]) >= enough


def _oddness(runs: list[str]) -> float:
    """Return the share of adjacent character pairs that are rare in real words."""
    pairs = [pair for run in runs for pair in pairwise(run)]
    return sum(_is_odd_pair(*pair) for pair in pairs) / max(len(pairs), 1)


def _is_odd_pair(first: str, second: str) -> bool:
    if first.isdigit() or second.isdigit():
        return first.isdigit() != second.isdigit()
    return (first.islower() and second.isupper()) or (first + second).lower() not in _COMMON_PAIRS
