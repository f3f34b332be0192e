"""What a plug-in declares: its name, how to recognise its library, its readers and its rules."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any

from hangscope.model.facts import FactKind

if TYPE_CHECKING:
    from hangscope.analyzers.rules import Rules
    from hangscope.memory.objects import Interpreter
    from hangscope.plugins.sample import LiveProcess, ProcessSample


@dataclass(frozen=True, kw_only=True)
class Readers:
    """The functions that read a live process and note facts, in the order in which they run."""

    # When the process is found, and at each sample before its stacks are read.
    before_stacks: Sequence[Callable[[LiveProcess, Interpreter], None]] = ()
    # At each sample in which the frames of its threads can be read.
    threads: Sequence[Callable[[ProcessSample], None]] = ()
    # At the end of each sample, even where its Python objects cannot be read.
    after_stacks: Sequence[Callable[[LiveProcess], None]] = ()
    # Besides Unreadable, the errors that only mean that there is nothing to read just now.
    ignored_errors: tuple[type[Exception], ...] = ()


@dataclass(frozen=True)
class Plugin:
    """What an entry point of the group `hangscope.plugins` refers to.

    `readers` and `rules` may be given as "module:NAME", and are then imported only when needed:
    a collector seldom needs rules, and the analysis of a bundle needs no readers.
    """

    name: str
    _: KW_ONLY
    # Its readers run in processes that have imported one of these; with none named, in all.
    modules: Sequence[str] = ()
    facts: Sequence[FactKind[Any]] = ()  # each kind that its readers note
    readers: Readers | str | None = None
    rules: Rules | str | None = None
