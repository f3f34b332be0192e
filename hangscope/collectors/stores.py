"""Which variables the code around a line can store to, so that a change has a known author."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence

from hangscope.collectors.spelling import Function, Source, called_name, calls_in, walk

LENGTH = "#"  # the last part of a path that stands for the length of a container
_RESIZERS = ("append", "appendleft", "extend", "insert", "add", "pop", "popleft", "remove")
_DEEPEST_CALL, _MOST_STORES = 3, 24


def stores_of(source: Source, around: Sequence[ast.AST], function: Function | None) -> list[str]:
    """Return the globals and attributes that these statements, and what they call, change.

    Each is a dotted path from a variable, such as `self.state.step`. The local variables of
    `function` are left out, since nobody else can change them.
    """
    code = list(walk([source.plain(statement) for statement in around]))
    paths = _stores(source, code, _globals_of(function) if function else None, 0)
    return list(dict.fromkeys(paths))[:_MOST_STORES]


def _stores(
    source: Source, code: Sequence[ast.AST], shared: set[str] | None, depth: int
) -> Iterator[str]:
    """`shared` holds the names that are global in this code. None says that all of them are."""
    # Whoever sets a counter to 0 need not be the one who counts in it.
    assignments = (node for node in code if isinstance(node, ast.Assign))
    resets = {
        t for node in assignments if isinstance(node.value, ast.Constant) for t in node.targets
    }
    for node in code:
        is_store = isinstance(getattr(node, "ctx", None), ast.Store) and node not in resets
        if is_store and (path := _path(node)) and ("." in path or shared is None or path in shared):
            yield path
        elif is_store and isinstance(node, ast.Subscript) and (path := _path(node.value)):
            yield f"{path}.{LENGTH}"
    for call in {ast.unparse(call.func): call for call in calls_in(code)}.values():
        receiver = [call.func.value] if isinstance(call.func, ast.Attribute) else []
        if called_name(call) in _RESIZERS:
            yield from (f"{path}.{LENGTH}" for path in map(_path, receiver) if path)
        for function in source.functions_behind(call) if depth < _DEEPEST_CALL else ():
            if isinstance(function, ast.AsyncFunctionDef):  # any thread may run the coroutine
                continue
            parameters = [parameter.arg for parameter in function.args.args]
            given = dict(zip(parameters, map(_path, [*receiver, *call.args]), strict=False))
            inner = list(walk(function.body))
            for path in _stores(source, inner, _globals_of(function), depth + 1):
                root, dot, rest = path.partition(".")
                if root := given.get(root, root):
                    yield root + dot + rest


def _globals_of(function: Function) -> set[str]:
    statements = walk(function.body)
    return {name for node in statements if isinstance(node, ast.Global) for name in node.names}


def _path(node: ast.AST) -> str:
    """Return `a.b.c` for `a.b["c"]`, and nothing for what cannot be found without running code."""
    match node:
        case ast.Name(id=name):
            return name
        case ast.Attribute(value=owner, attr=name):
            return _path(owner) and f"{_path(owner)}.{name}"
        case ast.Subscript(value=owner, slice=ast.Constant(value=str() | int() as key)):
            # Any other key might be a secret, and paths are saved.
            is_word = str(key).replace("_", "").isalpha() or isinstance(key, int)
            return _path(owner) and f"{_path(owner)}.{key}" if is_word else ""
    return ""
