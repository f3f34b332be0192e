"""Where a function has taken locks by the time it stands at a line, going by its source."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_FILE_TRY = re.compile(r"exists\(|is_?file\(|O_EXCL|LOCK_NB|FileExistsError|BlockingIOError")


@dataclass
class LockSites:
    entered: list[ast.expr] = field(default_factory=list)  # of `with` statements, outermost first
    entering: list[ast.expr] = field(default_factory=list)  # those of the line itself
    acquired: list[ast.expr] = field(default_factory=list)  # earlier, and not released since
    acquiring: list[ast.expr] = field(default_factory=list)
    is_one_line: bool = False  # `with lock: work()`, so the line may be past entering
    retries_a_file: bool = False  # the line is in a loop that tests for, makes or locks a file


def lock_sites(body: Sequence[ast.stmt], line: int) -> LockSites:
    sites, scope = LockSites(), body
    for node in ast.walk(ast.Module(list(body), [])):  # outer scopes come first
        if isinstance(node, _SCOPES) and node.body[0].lineno <= line <= (node.end_lineno or 0):
            scope = node.body
    for inner in _in_order(scope):
        if isinstance(inner, (ast.With, ast.AsyncWith)) and inner.lineno <= line <= (
            inner.end_lineno or 0
        ):
            sites.is_one_line |= inner.body[0].lineno == line == inner.lineno
            is_header = line < inner.body[0].lineno or line == inner.lineno
            (sites.entering if is_header else sites.entered).extend(
                i.context_expr for i in inner.items
            )
        elif isinstance(inner, (ast.While, ast.For)) and inner.lineno <= line <= (
            inner.end_lineno or 0
        ):
            sites.retries_a_file = _FILE_TRY.search(ast.unparse(inner)) is not None
        elif isinstance(inner, ast.Call) and isinstance(inner.func, ast.Attribute):
            lock, method = inner.func.value, inner.func.attr
            if method == "acquire" and inner.lineno <= line:
                (sites.acquired if inner.lineno < line else sites.acquiring).append(lock)
            elif method == "release" and inner.lineno < line:
                sites.acquired = [e for e in sites.acquired if ast.dump(e) != ast.dump(lock)]
    return sites


def _in_order(nodes: Sequence[ast.AST]) -> Iterator[ast.AST]:
    for node in nodes:
        if not isinstance(node, _SCOPES):
            yield node
            yield from _in_order(list(ast.iter_child_nodes(node)))
