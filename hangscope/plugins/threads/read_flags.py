"""The present values of what a waiting loop tests."""

from __future__ import annotations

import ast
import re
from collections.abc import Sequence

from hangscope import frames as known
from hangscope.memory.frames import LiveFrame
from hangscope.memory.objects import Interpreter
from hangscope.model.capture import Thread
from hangscope.plugins.sample import ProcessSample
from hangscope.plugins.threads.facts import FLAGS, LIMITER, Flag
from hangscope.plugins.threads.flag_sites import UNKNOWN, FlagSite

_NEAREST_FRAMES, _MOST_FLAGS, _MOST_WRITERS = 3, 3, 8
# The only strings that are kept, since any other may be private.
_STATES = re.compile(
    r"(?i)new|created|submitted|queued|scheduled|pending|waiting|starting|started|loading|running"
    r"|connecting|connected|disconnected|open|active|busy|idle|ready|paused|stopping|stopped"
    r"|closing|closed|done|finished|completed?|succeeded|failed|error|cancell?ed|unknown"
)
_LARGEST_NUMBER = 10**9


def note_flags(sample: ProcessSample, thread: Thread, frames: Sequence[LiveFrame]) -> None:
    """Note what the innermost loop around a thread's wait tests, if it is one that only waits."""
    if thread.fact(LIMITER):
        return
    awaited = thread.handoff.key if thread.handoff else None
    callers = [live for live in frames if not known.is_library(live.frame.file)]
    for live in callers[::-1][:_NEAREST_FRAMES]:
        if (poll := sample.poll_at(live.frame)) is None:
            continue
        is_own = known.has_own_code([live.frame])
        # A library's local variable mostly says what it was asked for, and not how that stands.
        sites = (s for s in poll.flags if is_own or not isinstance(s.expression, ast.Name))
        if flags := [f for site in sites if (f := _read(sample.python, live, site, awaited))]:
            thread.note(FLAGS, flags[:_MOST_FLAGS])
            is_endless = poll.only_tests_memory and not poll.has_deadline
            is_plain = len(flags) == len(poll.flags) and not (thread.handoff or thread.lock)
            thread.polls_for_ever = is_endless and is_plain and not is_own
            return


def _read(python: Interpreter, live: LiveFrame, site: FlagSite, awaited: str | None) -> Flag | None:
    """Return a flag as it is now, unless it cannot be put into words or is the `awaited` object."""
    if not (address := live.evaluate(site.expression)) or hex(address) == awaited:
        return None
    value = _scalar(python, address)
    if not (words := _describe(python, address) if value is UNKNOWN else repr(value)):
        return None
    writers = [(w.function, w.line) for w in site.writes if value is UNKNOWN or w.value != value]
    is_plain = value is not UNKNOWN and isinstance(site.expression, ast.Attribute)
    is_plain &= len(writers) <= _MOST_WRITERS
    text = ast.unparse(site.expression)
    return Flag(text, words, live.frame.file, site.line, writers[:_MOST_WRITERS], is_plain)


def _scalar(python: Interpreter, address: int) -> object:
    """Return the value of None, a bool, a small integer or a state's name, and else UNKNOWN."""
    if (kind := python.type_name(address)) in ("NoneType", "bool"):
        return None if kind == "NoneType" else python.is_true(address)
    if (number := python.integer(address)) is not None and abs(number) < _LARGEST_NUMBER:
        return number
    text = python.string(address) if kind == "str" else None
    return text if text and _STATES.fullmatch(text) else UNKNOWN


def _describe(python: Interpreter, address: int) -> str | None:
    """Put the state of a container, an event, a future or a member of an enum into words."""
    kind = python.type_name(address)
    attributes = {} if kind == "module" or python.is_class(address) else python.attributes(address)
    if "_name_" in attributes:
        return f"{kind}.{python.string(attributes['_name_'])}"
    flag = attributes.get("_flag") or attributes.get("_value", 0)
    if kind == "Event" and python.kind_of(flag) == "bool":
        return "set" if python.is_true(flag) else "not set"
    if "_done_callbacks" in attributes:
        return (python.string(attributes["_state"]) or "").lower()
    items = attributes.get("queue") or attributes.get("_queue") if kind.endswith("Queue") else None
    if (count := python.length(items or address)) is None:
        return None
    items_held = "1 item" if count == 1 else f"{count:,} items"
    return f"a {kind.rpartition('.')[2]} of {items_held}" if count else "empty"
