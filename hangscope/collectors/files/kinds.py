"""Telling what a file is from its first bytes. Its name plays no part."""

from __future__ import annotations

import json
import re
from typing import Literal

HEAD = 8192
Kind = Literal[
    "gzip", "bzip2", "xz", "zip", "tar", "core", "pickled dump", "JSON dump", "py-spy JSON",
    "text", "other",
]  # fmt: skip
PACKED = ("gzip", "bzip2", "xz", "zip", "tar")

_SIGNATURES: dict[Kind, re.Pattern[bytes]] = {
    "gzip": re.compile(rb"\x1f\x8b\x08"),
    "bzip2": re.compile(rb"BZh\d1AY&SY"),
    "xz": re.compile(rb"\xfd7zXZ\0"),
    "zip": re.compile(rb"PK\x03\x04"),
    "tar": re.compile(rb".{257}ustar[\0 ]", re.DOTALL),
    "core": re.compile(rb"\x7fELF.{12}(\x04\0|\0\x04)", re.DOTALL),
    "pickled dump": re.compile(rb"\x80[\2-\5].*?(pg_config|entries|profiling_name|seq_id)", re.S),
}
_JSON_DUMP = re.compile(
    r'\s*\{\s*"(version|entries|pg_config|pg_status|\w+_version|nccl_comm_state)"'
    r'(?:(?<=pg_config")|.*"(pg_config|pg_status|profiling_name|\w*seq_id|nccl_comm_state)")',
    re.DOTALL,
)
_PY_SPY_JSON = re.compile(r'\s*\[\s*\{.*"thread_id".*"frames"', re.DOTALL)
_CONTROL = re.compile(r"[\x01-\x06\x0e-\x1a\x1c-\x1f]")


def encoding_of(head: bytes) -> str:
    """Guess a file's text encoding from its first bytes.

    PowerShell's `>` writes UTF-16. Leading zeros are no sign of that: a log that was rotated in
    place begins with a hole.
    """
    return json.detect_encoding(head) if any(head[:4]) else "utf-8"


def kind_of(head: bytes) -> Kind:
    if kind := next((kind for kind, form in _SIGNATURES.items() if form.match(head)), None):
        return kind
    text = head.decode(encoding_of(head), "replace")
    if _JSON_DUMP.match(text):
        return "JSON dump"
    if _PY_SPY_JSON.match(text):
        return "py-spy JSON"
    # A log on NFS can have a hole of zeros; it has few other control characters.
    scattered_zeros = len(re.findall("\0+", text))
    return "other" if len(_CONTROL.findall(text)) + scattered_zeros > 2 + len(text) / 50 else "text"
