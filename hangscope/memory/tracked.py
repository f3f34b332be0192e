"""Finding objects to which nothing known refers, in the lists of the garbage collector."""

from __future__ import annotations

import time
from collections import defaultdict

from hangscope.memory.objects import Interpreter

_STATE_WORDS, _TRIES = 1400, 3
_LINKS = 16  # the bytes before an object: the next one's links, and the previous one's
_FLAGS = 3  # in a link's low bits


def tracked_objects(
    python: Interpreter, most: int, seconds: float
) -> tuple[dict[int, list[int]], bool]:
    """Return the newest `most` objects of each generation by their type, and whether that is all.

    The program runs on, so a list may break off where an object was just freed. It is then read
    again.
    """
    deadline, heads = time.monotonic() + seconds, _heads(python)
    found: dict[int, list[int]] = defaultdict(list)

    def walk(head: int) -> bool | None:
        """Add a list's objects. Return whether its end was reached, or None if it broke off."""
        later, link = head, python.memory.word(head + 8) & ~_FLAGS
        for count in range(most):
            if link == head or (count % 4096 == 4095 and time.monotonic() > deadline):
                break
            words = python.memory.words_or_none(link, 4)
            if not words or (count and words[0] & ~_FLAGS != later):
                return None
            found[words[3]].append(link + _LINKS)
            later, link = link, words[1] & ~_FLAGS
        return link == head

    tries = ((walk(head) for _ in range(_TRIES)) for head in heads)
    ends = [next((end for end in each if end is not None), False) for each in tries]
    return found, bool(ends) and all(ends)


def _heads(python: Interpreter) -> list[int]:
    """Return the heads of the generations that have objects, the youngest first.

    Their offset differs in every release. A head is known by an object that links back to it.
    """
    start = python.memory.word(python.first_thread_state() + 16)
    return [
        start + 8 * index
        for index, first in enumerate(python.memory.words(start, _STATE_WORDS))
        for back in python.memory.words_or_none(first, 2)[1:]
        if back & ~_FLAGS == start + 8 * index != first and python.kind_of(first + _LINKS)
    ]
