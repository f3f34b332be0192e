"""What a plug-in knows of a thread or process, in a type of its own."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass
from typing import Any, Generic, TypeVar, overload

from hangscope.model.codec import DAMAGE, convert, to_builtins

Value = TypeVar("Value")


@dataclass(frozen=True)
class FactKind(Generic[Value]):
    """The name under which a fact is stored, and its type, which must be one that JSON can hold."""

    name: str
    type: type[Value]
    _: KW_ONLY
    # A thread keeps it from one sample to the next. A process keeps all of its facts.
    is_lasting: bool = False
    # Its strings are ids, which look like secrets, so only known secrets are masked in them.
    has_ids: bool = False
    is_saved: bool = True  # False for one that only serves while the process is being read

    def parse(self, stored: object) -> Value | None:
        """Convert stored JSON to this kind's type. Return None if it does not fit."""
        try:
            return convert(stored, self.type)
        except (*DAMAGE, TypeError):
            return None


class HasFacts:
    """Gives a record typed access to its plug-ins' facts.

    They are stored as plain JSON, so those of a plug-in that is not installed survive.
    """

    __slots__ = ()
    facts: dict[str, Any]

    @overload
    def fact(self, kind: FactKind[Value]) -> Value | None: ...
    @overload
    def fact(self, kind: FactKind[Value], default: Value) -> Value: ...
    def fact(self, kind: FactKind[Value], default: Value | None = None) -> Value | None:
        """Return the fact of that kind. One that is stored with another type counts as missing."""
        stored = self.facts.get(kind.name)
        value = None if stored is None else kind.parse(stored)
        return default if value is None else value

    def note(self, kind: FactKind[Value], value: Value | None) -> None:
        """Set the fact of that kind, or with None remove it."""
        # Records that were loaded together share their dictionaries.
        others = {name: stored for name, stored in self.facts.items() if name != kind.name}
        own = {} if value is None else {kind.name: to_builtins(value)}
        self.facts = others | own  # type: ignore[misc]
