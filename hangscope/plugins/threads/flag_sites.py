"""What a waiting loop tests, and which functions of its file can change that."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from typing import NamedTuple

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_CHANGES = {
    *("set", "clear", "put", "put_nowait", "get", "get_nowait", "set_result", "set_exception"),
    *("append", "appendleft", "extend", "add", "update", "pop", "popleft", "remove", "discard"),
}
UNKNOWN = object()


class Write(NamedTuple):
    function: str
    line: int
    value: object = UNKNOWN  # the constant that it assigns


class FlagSite(NamedTuple):
    line: int  # of the loop
    expression: ast.expr
    writes: list[Write]


class Poll(NamedTuple):
    """A loop that waits or retries."""

    flags: list[FlagSite]
    only_tests_memory: bool  # so only another thread can end it
    has_deadline: bool


def flag_sites(body: Sequence[ast.stmt], line: int, tests: Sequence[ast.expr]) -> list[FlagSite]:
    """Return the variables and attributes in the `tests` of the loop at `line`."""
    paths = {ast.unparse(path): path for test in tests for path in _paths(test)}
    return [FlagSite(line, path, list(_writes(body, path))) for path in paths.values()]


def _paths(node: ast.AST) -> Iterator[ast.expr]:
    if _last_name(node) and isinstance(node, ast.expr):
        yield node
        return
    parts = list(ast.iter_child_nodes(node))
    if isinstance(node, ast.Call):  # of `queue.empty()`, it is the queue that matters
        parts = [*node.args, *([node.func.value] if isinstance(node.func, ast.Attribute) else [])]
    for part in parts:
        yield from _paths(part)


def _last_name(node: ast.AST) -> str | None:
    """Return the last part of a path of names, attributes and plain keys, or else None."""
    match node:
        case ast.Name(id=name):
            return name
        case ast.Attribute(value=owner, attr=name) if _last_name(owner):
            return name
        case ast.Subscript(value=owner, slice=ast.Constant(value=key)) if _last_name(owner):
            return str(key) if f"_{key!s}".isidentifier() else None
    return None


def _writes(body: Sequence[ast.stmt], path: ast.expr) -> Iterator[Write]:
    def is_flag(node: ast.AST) -> bool:
        return type(node) is type(path) and _last_name(node) == _last_name(path)

    scopes = (node for top in body for node in ast.walk(top) if isinstance(node, _FUNCTIONS))
    writes = {}
    for function in (scope for scope in scopes if scope.name != "__init__"):
        nodes = list(ast.walk(function))
        shared = (n.names for n in nodes if isinstance(n, (ast.Global, ast.Nonlocal)))
        can_assign = not isinstance(path, ast.Name) or any(path.id in names for names in shared)
        for node in nodes:
            match node:
                case ast.Assign(targets=[target], value=ast.Constant(value=value)):
                    if can_assign and is_flag(target):
                        writes[node.lineno] = Write(function.name, node.lineno, value)
                case ast.Call(func=ast.Attribute(value=owner, attr=method)):
                    if method in _CHANGES and is_flag(owner):
                        writes[node.lineno] = Write(function.name, node.lineno)
                case ast.Name() | ast.Attribute() | ast.Subscript() if _is_stored(node):
                    is_item = isinstance(node, ast.Subscript) and is_flag(node.value)
                    is_new = writes.get(node.lineno, Write("", 0)).function != function.name
                    if is_new and (is_item or (can_assign and is_flag(node))):
                        writes[node.lineno] = Write(function.name, node.lineno)
    yield from writes.values()


def _is_stored(node: ast.Name | ast.Attribute | ast.Subscript) -> bool:
    return not isinstance(node.ctx, ast.Load)
