"""Bringing a process's record of an earlier bundle format up to date, as plain JSON."""

from __future__ import annotations

from typing import Any

from msgspec import ValidationError

from hangscope.model.capture import Process, Thread
from hangscope.model.codec import decode, encode

Stored = dict[str, Any]
_PROCESS_FIELDS, _THREAD_FIELDS = set(Process.__struct_fields__), set(Thread.__struct_fields__)


def migrate_json(data: bytes, version: int) -> bytes:
    """Return a process's file as this release would have it. Raises one of `DAMAGE`."""
    process = decode(data, dict)
    try:
        migrate(process, version)
    except (AttributeError, TypeError):
        raise ValidationError("it is not the record of a process") from None
    return encode(process)


def migrate(process: Stored, version: int) -> None:
    """Change a process's record of that format into one of the current format.

    Each step must be harmless on format 2, since without a manifest that is taken for format 1.
    """
    if version < 2:
        _from_format_1(process)
    if version < 3:
        _from_format_2(process)


def _from_format_1(process: Stored) -> None:
    """Move the futures that a thread runs into `runs`. Format 1 had `runs KEY` in `serves`."""
    for thread in process.get("threads", ()):
        if runs := [entry for entry in thread.get("serves", ()) if entry.startswith("runs ")]:
            thread["serves"] = [entry for entry in thread["serves"] if entry not in runs]
            thread["runs"] = [entry.removeprefix("runs ") for entry in runs]


def _from_format_2(process: Stored) -> None:
    """Move plug-ins' fields into `facts`, and set `is_queued` and `awaits_channel`.

    Format 2 had a field for each fact of a plug-in, and knew a queued group by its backend's name.
    """
    _gather_facts(process, _PROCESS_FIELDS)
    for group in process.get("groups", ()):
        group["is_queued"] = "nccl" in group.get("backend", "")
    for thread in process.get("threads", ()):
        if "awaits_zeromq" in thread:
            thread["awaits_channel"] = thread.pop("awaits_zeromq")
        _gather_facts(thread, _THREAD_FIELDS)


def _gather_facts(record: Stored, fields: set[str]) -> None:
    for name in [name for name in record if name not in fields]:
        record.setdefault("facts", {})[name] = record.pop(name)
