"""What a plug-in knows of a thread or process, in a type of its own."""

from __future__ import annotations

from typing import Any, Generic, TypeVar, overload

from hangscope.model.codec import convert, to_builtins

Value = TypeVar("Value")


class FactKind(Generic[Value]):
    """The name under which a fact is stored, and its type, which must be one that JSON can hold."""

    def __init__(self, name: str, type_: type[Value]) -> None:
        self.name, self.type = name, type_


class HasFacts:
    """Facts are stored as plain JSON, so those of a plug-in that is not installed survive."""

    __slots__ = ()
    facts: dict[str, Any]

    @overload
    def fact(self, kind: FactKind[Value]) -> Value | None: ...
    @overload
    def fact(self, kind: FactKind[Value], default: Value) -> Value: ...
    def fact(self, kind: FactKind[Value], default: Value | None = None) -> Value | None:
        """Return the fact of that kind. Raise ValueError if what is stored has another type."""
        stored = self.facts.get(kind.name)
        return default if stored is None else convert(stored, kind.type)

    def note(self, kind: FactKind[Value], value: Value | None) -> None:
        """Set the fact of that kind, or with None remove it."""
        # Records that were loaded together share their dictionaries.
        others = {name: stored for name, stored in self.facts.items() if name != kind.name}
        own = {} if value is None else {kind.name: to_builtins(value)}
        self.facts = others | own  # type: ignore[misc]
