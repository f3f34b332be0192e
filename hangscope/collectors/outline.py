"""Reducing a source file to what a capture keeps of it: a line, and the blocks around it."""

from __future__ import annotations

import ast
import re
import warnings
from collections.abc import Sequence
from functools import cached_property
from importlib.util import decode_source

from hangscope.collectors.loops import LOOPS, SCOPES, Loops
from hangscope.collectors.redact.code import mask_file
from hangscope.model.capture import Block, Site
from hangscope.plugins.threads.lock_sites import LockSites, lock_sites

_LONGEST_LINE = 300
_RANK = re.compile(r"(?i)rank|(process|proc|host)_?(index|id)|is_(main|master|primary|lead|chief)")


class Outline:
    def __init__(self, source: bytes) -> None:
        try:
            text = decode_source(source)
        except (SyntaxError, UnicodeDecodeError, LookupError):
            text = source.decode(errors="replace")
        self._text = text
        self._body: list[ast.stmt] = []
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                self._body = ast.parse(text).body
        except (SyntaxError, ValueError, RecursionError):
            pass  # the job's Python may be newer than ours; its lines can still be shown
        self._loops = Loops(self._body)

    @cached_property
    def _lines(self) -> list[str]:
        """Masked here, since only the whole file shows which lines lie within a string."""
        return mask_file(self._text)

    def lock_sites(self, line: int) -> LockSites:
        return lock_sites(self._body, line)

    def calls_at(self, line: int) -> list[ast.Call]:
        nodes = (node for top in self._body if _spans(top, line) for node in ast.walk(top))
        return [node for node in nodes if isinstance(node, ast.Call) and _spans(node, line)]

    def site(self, line: int, function: str) -> Site | None:
        if not 1 <= line <= len(self._lines):
            return None
        blocks: list[Block] = []
        for node in _enclosing(self._body, line, function):
            if isinstance(node, LOOPS):
                blocks.append(self._loops.block(node, line))
            elif isinstance(node, ast.If):
                blocks += _branches(node, line)
        return Site(self._lines[line - 1].rstrip()[:_LONGEST_LINE], blocks)


def _enclosing(body: Sequence[ast.AST], line: int, function: str) -> list[ast.AST]:
    """The statements around a line within its function, outermost first."""
    path: list[ast.AST] = []
    while node := next((node for node in body if _spans(node, line)), None):
        if isinstance(node, SCOPES) and function == "<module>" and node.lineno == line:
            break
        path = [] if isinstance(node, SCOPES) else [*path, node]
        body = [child for child in ast.iter_child_nodes(node) if not isinstance(child, ast.expr)]
    return path


def _branches(node: ast.If, line: int) -> list[Block]:
    return [
        Block(
            "if",
            branch[0].lineno,
            branch[-1].end_lineno or line,
            node.lineno,
            periodic=_periodic(node.test),
            tests_rank=_RANK.search(ast.unparse(node.test)) is not None,
        )
        for branch in (node.body, node.orelse)
        if any(_spans(statement, line) for statement in branch)
    ]


def _spans(node: ast.AST, line: int) -> bool:
    if isinstance(node, ast.match_case):  # the one statement-like node without a position
        return any(_spans(statement, line) for statement in node.body)
    return getattr(node, "lineno", 0) <= line <= (getattr(node, "end_lineno", None) or 0)


def _periodic(test: ast.expr) -> bool:
    nodes = list(ast.walk(test))
    return (
        any(isinstance(node, ast.Mod) for node in nodes)
        and not any(isinstance(node, ast.BoolOp) for node in nodes)
        and "rank" not in ast.unparse(test).lower()
    )
