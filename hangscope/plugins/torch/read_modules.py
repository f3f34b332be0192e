"""Naming the part of a model in which a rank stands, and the parameters that got no gradient."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import islice

from hangscope.memory.arrays import has_gradient
from hangscope.memory.frames import LiveFrame
from hangscope.memory.objects import Interpreter

_MOST_MODULES, _MOST_PARAMETERS = 1500, 600
_WRAPPED = ("_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_orig_mod", "_forward_module")
# FSDP's hooks have a record at hand, which leads to their module by one of these.
_HOLDERS = ("modules", "_modules", "_fully_sharded_module")


def read_model(python: Interpreter, frames: Sequence[LiveFrame]) -> tuple[str, list[str]]:
    """Return the name of the innermost module in a stack, and the parameters without a gradient.

    The name is empty for the whole model. No parameter is listed if none has a gradient.
    """
    near = [own for live in frames for value in live.nearby() for own in _modules(python, value)]
    called = [m for live in frames for v in live.variables.values() for m in _modules(python, v)]
    tree: dict[int, str] = {}
    for root in dict.fromkeys(near):
        if root not in tree:
            tree |= dict(islice(_tree(python, root, ""), max(0, _MOST_MODULES - len(tree))))
    parameters = (
        (f"{prefix}.{name}".lstrip("."), parameter)
        for module, prefix in tree.items()
        for name, parameter in python.names(python.attributes(module)["_parameters"]).items()
        if python.type_name(parameter) != "NoneType"
    )
    graded = {name: has_gradient(python, own) for name, own in islice(parameters, _MOST_PARAMETERS)}
    without = [name for name, has in graded.items() if not has] if any(graded.values()) else []
    return tree.get(called[-1], "") if called else "", without


def _modules(python: Interpreter, value: int) -> list[int]:
    """Return the object if it is a module, or the module for which it is FSDP's record."""
    if _is_module(python, value):
        return [value]
    if not python.kind_of(value).startswith(("FSDP", "FlatParamHandle")):
        return []
    held = filter(None, map(python.attributes(value).get, _HOLDERS))
    return [m for own in held for m in (own, *python.elements(own)[:1]) if _is_module(python, m)]


def _is_module(python: Interpreter, value: int) -> bool:
    is_named_so = bool(python.kind_of(value)) and "Module" in python.ancestry(value)
    return is_named_so and "_parameters" in python.attributes(value)


def _tree(python: Interpreter, module: int, prefix: str) -> Iterator[tuple[int, str]]:
    waiting = [(module, prefix)]
    for module, prefix in waiting:
        yield module, prefix
        for name, child in python.names(python.attributes(module)["_modules"]).items():
            is_wrapped = name in _WRAPPED or (name == "module" and not prefix)
            if python.type_name(child) != "NoneType":
                waiting.append((child, prefix if is_wrapped else f"{prefix}.{name}".lstrip(".")))
