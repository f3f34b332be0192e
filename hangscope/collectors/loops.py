"""What a loop's source says of it: whether it works or only waits, and what would end it."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator, Sequence
from enum import Flag, auto
from typing import NamedTuple

from hangscope.collectors.spelling import SCOPES, Source, called_name, calls_in, walk
from hangscope.model.capture import Block

LOOPS = (ast.For, ast.AsyncFor, ast.While)
Loop = ast.For | ast.AsyncFor | ast.While

# Functions of libraries, by the last part of their names.
_CLOCKS = re.compile(r"time|monotonic|perf_counter|(time|monotonic|perf_counter)_ns|now|utcnow")
_MEMORY_PROBES = re.compile(
    r"len|abs|min|max|any|all|bool|isinstance|is_set|is_alive|is_completed|done|ready|locked|empty"
    r"|full|qsize|poll"
)
_OTHER_PROBES = re.compile(r"exists|is_?(file|dir)")
_SENSES = re.compile(
    f"{_CLOCKS.pattern}|{_OTHER_PROBES.pattern}|is_alive|is_completed"
    "|len|qsize|full|wait|poll|random|uniform"
)
_CHATTER = re.compile(r"sleep|wait|print|flush|debug|info|warning|sched_yield")
_BOOKKEEPING = re.compile(
    r"(get|put)(_nowait)?|append(left)?|pop(left)?|add|remove|discard|extend|clear|set|notify(_all)?"
    r"|task_done|acquire|release|items|keys|values|list|deque|random|uniform"
)
_TAKES = re.compile(r"get|recv(_\w+|from)?|read(line)?|accept|next|pop(left)?|heappop")
_DEEPEST_CALL = 3


class _Effect(Flag):
    ASKS = auto()  # how things stand
    WAITS = auto()  # or says that it does
    STORES = auto()  # where another thread can see it
    SHUFFLES = auto()  # moves items about, or takes locks
    WORKS = auto()
    SENSES = auto()  # a clock, a count, or anything outside memory


class _Exit(NamedTuple):
    tests: list[ast.expr]
    is_on_success: bool = False  # it is taken once something has stopped raising
    raises: bool = False


class Loops:
    """Describes the loops of one file."""

    def __init__(self, source: Source) -> None:
        self._source = source

    def block(self, loop: Loop, line: int) -> Block:
        block = Block("for", loop.lineno, loop.body[-1].end_lineno or line)
        loop = self._source.plain(loop)
        own = walk(loop.body, skipping=SCOPES + LOOPS)
        block.skippable = any(isinstance(n, ast.Continue) and n.lineno < line for n in own)
        body, exits = list(walk(loop.body)), list(_exits(loop.body))
        if isinstance(loop, ast.While):
            self._describe_while(block, loop, body, exits)
        else:
            block.counters = [n.id for n in ast.walk(loop.target) if isinstance(n, ast.Name)]
            self._describe_for(block, body, exits)
        return block

    def _describe_for(self, block: Block, body: list[ast.AST], exits: list[_Exit]) -> None:
        block.pauses = bool(exits) and self._pauses(body)
        # A further turn of a loop that ends on its first success shows only one more failure.
        block.retries = any(way.is_on_success for way in exits)
        if block.pauses:
            block.only_waits = self._effects(body) in _Effect.ASKS | _Effect.WAITS | _Effect.SENSES
            tests = [test for way in exits if not way.raises for test in way.tests]
            is_alike = not _works_on(block.counters, body)
            block.retries |= block.only_waits or (is_alike and _tests_a_result(tests, body))
        block.tests_outside = block.retries and _tests_outside(exits, body)

    def _pauses(self, nodes: Sequence[ast.AST]) -> bool:
        """Whether it pauses, itself or in a function that does nothing else."""
        return any(
            _is_pause(call)
            or (
                self._effect_of_call(call, True, 0) in _Effect.WAITS | _Effect.SENSES
                and any(map(_is_pause, self._code_behind(call)))
            )
            for call in calls_in(nodes)
        )

    def _code_behind(self, call: ast.Call) -> list[ast.AST]:
        functions = self._source.functions_behind(call)
        return [node for function in functions for node in walk(function.body)]

    def _describe_while(
        self, block: Block, loop: ast.While, body: list[ast.AST], exits: list[_Exit]
    ) -> None:
        leaves = bool(exits) or any(isinstance(n, (ast.Yield, ast.YieldFrom)) for n in body)
        is_forever = isinstance(loop.test, ast.Constant)
        exits = [*exits, *([] if is_forever else [_Exit(_parts(loop.test))])]
        tests = [test for way in exits for test in way.tests]
        nodes = [*ast.walk(loop.test), *body]
        effects, pauses = self._effects(nodes, can_leave=leaves), self._pauses(nodes)
        counted = _counted(body)
        counting = [test for test in tests if _is_counting(test, counted, body)]
        others = [test for test in tests if test not in counting]
        takes = _takes_input(loop, body)

        block.is_sealed = not effects & (_Effect.WORKS | _Effect.SENSES)
        effects &= ~_Effect.SENSES
        block.kind, block.endless = "while", is_forever and not leaves
        block.does_nothing = effects in _Effect.ASKS | _Effect.STORES
        block.only_waits = effects in _Effect.ASKS | _Effect.WAITS
        block.pauses, block.counters = pauses, sorted(filter(str.isidentifier, counted))
        block.is_light = _Effect.WORKS not in effects
        block.only_computes = not calls_in(nodes) and _Effect.STORES not in effects
        stored = {ast.unparse(n) for n in body if isinstance(getattr(n, "ctx", None), ast.Store)}
        read = {ast.unparse(n) for n in ast.walk(loop.test) if isinstance(n, ast.expr)}
        block.ignores_its_test = block.does_nothing and not leaves and not stored & read
        is_failing = any(way.is_on_success for way in exits) or _notes_success(others, body)
        is_tried = is_failing or _tests_a_result(others, body)
        block.retries = is_tried and not takes and (is_failing or pauses or not counted)
        is_waiting = block.retries or (block.only_waits and bool(others and pauses))
        block.is_bounded = takes or (bool(counting) and not is_waiting)
        each_turn = [loop.test, *(s.value for s in loop.body if isinstance(s, ast.Expr))]
        block.periodic = not block.retries and self._pauses(list(walk(each_turn)))
        block.tested = sorted({name for test in others for name in _names(test)} - {"self"})
        block.tests_outside = _tests_outside([_Exit(others), *exits[:-1]], body) or is_tried
        block.steps = None if leaves else self._steps(loop.test, body)
        if block.steps is not None:
            block.tested = sorted(_names(loop.test))

    def _effects(
        self, nodes: Sequence[ast.AST], *, can_leave: bool = True, depth: int = 0
    ) -> _Effect:
        found = _Effect(0)
        for node in nodes:
            found |= _Effect.SENSES if _senses_time(node) else _Effect(0)
            if isinstance(node, ast.Call):
                found |= self._effect_of_call(node, can_leave, depth)
            elif isinstance(node, (ast.Await, ast.BinOp)) and not _is_light(node):
                found |= _Effect.WORKS
            elif depth and isinstance(node, (ast.AugAssign, *LOOPS)):
                found |= _Effect.SHUFFLES
            elif isinstance(getattr(node, "ctx", None), ast.Store):
                is_own = isinstance(node, ast.Name) and node.id not in self._source.shared_names
                found |= _Effect(0) if is_own else _Effect.SHUFFLES if depth else _Effect.STORES
        return found

    def _effect_of_call(self, call: ast.Call, can_leave: bool, depth: int) -> _Effect:
        name = called_name(call)
        if depth < _DEEPEST_CALL and (code := self._code_behind(call)):
            return self._effects(code, depth=depth + 1)
        # A loop that takes items without ever leaving serves a queue, however wastefully.
        is_try = (can_leave and name == "get_nowait") or _is_yield(call)
        if is_try or _MEMORY_PROBES.fullmatch(name) or _OTHER_PROBES.fullmatch(name):
            return _Effect.ASKS
        if _CHATTER.fullmatch(name) or _CLOCKS.fullmatch(name):
            return _Effect.WAITS
        return _Effect.SHUFFLES if _BOOKKEEPING.fullmatch(name) else _Effect.WORKS

    def _steps(self, test: ast.expr, body: Sequence[ast.AST]) -> list[str] | None:
        """The variables by which alone the loop changes what its test compares."""
        if not isinstance(test, ast.Compare) or isinstance(test.ops[0], (ast.Eq, ast.Is, ast.In)):
            return None
        sides = [test.left, *test.comparators]
        if not all(isinstance(side, (ast.Name, ast.Constant)) for side in sides):
            return None
        added = {
            node.target: node.value.id
            for node in body
            if isinstance(node, ast.AugAssign) and isinstance(node.op, (ast.Add, ast.Sub))
            if isinstance(node.value, ast.Name)
        }
        stores = [n for n in body if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)]
        tested = _names(test)
        changes = [store for store in stores if store.id in tested]
        steps = {added[store] for store in changes if store in added}
        is_changed = any(store not in added for store in changes) or any(
            store.id in steps for store in stores
        )
        return None if is_changed or (tested | steps) & self._source.shared_names else sorted(steps)


def exit_tests(loop: Loop) -> tuple[list[ast.expr], bool]:
    """Return the tests by which a loop ends well, and whether it also ends by a clock."""
    body = list(walk(loop.body))
    ways = [_Exit(_parts(loop.test) if isinstance(loop, ast.While) else []), *_exits(loop.body)]
    timed = {test for way in ways for test in way.tests if _is_counting(test, set(), body)}
    tests = [test for way in ways if not way.raises for test in way.tests if test not in timed]
    return tests, bool(timed)


def _names(test: ast.expr) -> set[str]:
    nodes = list(ast.walk(test))
    variables = {node.id for node in nodes if isinstance(node, ast.Name)}
    return variables | {node.attr for node in nodes if isinstance(node, ast.Attribute)}


def _senses_time(node: ast.AST) -> bool:
    """Whether one turn may differ from the last through it, though nobody else has acted."""
    if isinstance(node, ast.Call):
        is_timed = any(keyword.arg == "timeout" for keyword in node.keywords)
        return is_timed or _SENSES.fullmatch(called_name(node)) is not None
    return isinstance(node, ast.AugAssign) and not isinstance(node.target, ast.Name)


def _is_yield(call: ast.Call) -> bool:
    return called_name(call) == "sched_yield" or ast.unparse(call).endswith("sleep(0)")


def _is_pause(node: ast.AST) -> bool:
    if not isinstance(node, ast.Call) or _is_yield(node):
        return False
    return called_name(node) == "sleep" or (
        called_name(node) == "wait" and bool(node.args or node.keywords)
    )


def _is_light(node: ast.AST) -> bool:
    """Arithmetic with a constant, as on a counter; any other may be on tensors."""
    if isinstance(node, ast.Await):
        return isinstance(node.value, ast.Call)  # which speaks for itself
    return isinstance(node, ast.BinOp) and any(
        isinstance(side, ast.Constant) for side in (node.left, node.right)
    )


def _parts(test: ast.expr) -> list[ast.expr]:
    if isinstance(test, ast.BoolOp):
        return [part for value in test.values for part in _parts(value)]
    return [test]


def _exits(
    nodes: Sequence[ast.AST], way: _Exit | None = None, *, is_nested: bool = False
) -> Iterator[_Exit]:
    """Each `break`, `return` and `raise` that leaves the loop, with the tests that lead to it."""
    way = way or _Exit([])
    for node in nodes:
        if isinstance(node, (ast.Return, ast.Raise, ast.Break)):
            if not (is_nested and isinstance(node, ast.Break)):
                yield way._replace(raises=isinstance(node, ast.Raise))
        elif isinstance(node, ast.If):
            under = _Exit([*way.tests, *_parts(node.test)])
            yield from _exits([*node.body, *node.orelse], under, is_nested=is_nested)
        elif isinstance(node, (ast.Try, ast.With)) and _catches(node):
            tried = way._replace(is_on_success=True)
            attempt = [*node.body, *getattr(node, "orelse", ())]
            for inner in _exits(attempt, tried, is_nested=is_nested):
                yield inner._replace(is_on_success=inner.tests == way.tests == [])
            if isinstance(node, ast.Try):
                yield from _exits([*node.handlers, *node.finalbody], way, is_nested=is_nested)
                if not way.tests and all(
                    isinstance(handler.body[-1], ast.Continue) for handler in node.handlers
                ):
                    way = tried  # what follows is reached only by a turn that has succeeded
        elif not isinstance(node, (*SCOPES, ast.expr)):
            children = list(ast.iter_child_nodes(node))
            yield from _exits(children, way, is_nested=is_nested or isinstance(node, LOOPS))


def _catches(node: ast.AST) -> bool:
    if isinstance(node, ast.With):
        managers = [item.context_expr for item in node.items]
        return any(called_name(call) == "suppress" for call in calls_in(managers))
    return isinstance(node, ast.Try) and bool(node.handlers)


def _notes_success(tests: Sequence[ast.expr], body: Sequence[ast.AST]) -> bool:
    """Whether it goes on while a variable is unset, and sets that once nothing has raised."""
    attempts = [node for node in body if isinstance(node, (ast.Try, ast.With)) and _catches(node)]
    flags = {
        ast.unparse(target)
        for attempt in attempts
        for node in (*attempt.body, *getattr(attempt, "orelse", ()))
        if isinstance(node, ast.Assign)
        for target in node.targets
    }
    unset = {form for flag in flags for form in (f"not {flag}", f"{flag} is None")}
    return bool(tests) and ast.unparse(tests[-1]) in unset


def _works_on(counters: Sequence[str], body: Sequence[ast.AST]) -> bool:
    """Whether a `for` hands its variable to a call that does more than pause or report."""
    calls = calls_in(body)
    chatter = {node for c in calls if _CHATTER.fullmatch(called_name(c)) for node in ast.walk(c)}
    chatter |= {node for n in body if isinstance(n, ast.Raise) for node in ast.walk(n)}
    return any(
        _names(call).intersection(counters)
        for call in calls
        if call not in chatter and not _MEMORY_PROBES.fullmatch(called_name(call))
    )


def _counted(body: Sequence[ast.AST]) -> set[str]:
    """What the loop counts up or down, or fills."""
    counted = {ast.unparse(node.target) for node in body if isinstance(node, ast.AugAssign)}
    for call in calls_in(body):
        if called_name(call) in ("append", "extend", "add"):
            counted.add(f"len({ast.unparse(call.func).rpartition('.')[0]})")
    return counted


def _is_counting(test: ast.expr, counted: set[str], body: Sequence[ast.AST]) -> bool:
    """Whether it watches a clock, or something that the loop counts."""
    nodes, names = list(ast.walk(test)), _names(test)
    for node in body:
        if isinstance(node, ast.Assign) and names & set(map(ast.unparse, node.targets)):
            nodes += ast.walk(node.value)
    is_timed = any(_CLOCKS.fullmatch(called_name(call)) for call in calls_in(nodes))
    return is_timed or any(ast.unparse(n) in counted for n in ast.walk(test) if _is_value(n))


def _is_value(node: ast.AST) -> bool:
    return isinstance(node, (ast.Name, ast.Attribute, ast.Subscript, ast.Call))


def _tests_a_result(tests: Sequence[ast.expr], body: Sequence[ast.AST]) -> bool:
    """Whether the loop ends once something that it calls gives the right answer."""
    results = {
        target.id
        for node in body
        if isinstance(node, ast.Assign) and calls_in(list(ast.walk(node.value)))
        for targets in node.targets
        for target in ast.walk(targets)
        if isinstance(target, ast.Name) and isinstance(target.ctx, ast.Store)
    }
    for test in tests:
        is_end_of_input = ast.unparse(test) in {f"{name} is None" for name in results}
        called = (called_name(call) for call in calls_in(list(ast.walk(test))))
        asks = any(not (_MEMORY_PROBES.fullmatch(name) or name == "wait") for name in called)
        if asks or (_names(test) & results and not is_end_of_input):
            return True
    return False


def _tests_outside(exits: Sequence[_Exit], body: Sequence[ast.AST]) -> bool:
    tests = [test for way in exits for test in way.tests]
    return any(way.is_on_success for way in exits) or _tests_a_result(tests, body)


def _takes_input(loop: ast.While, body: Sequence[ast.AST]) -> bool:
    """Whether each turn blocks for, or uses up, an item that it does not put back."""
    first = [s for top in loop.body for s in (top.body if isinstance(top, ast.Try) else [top])]
    plain = [s for s in first if isinstance(s, (ast.Assign, ast.Expr))]
    refilled = {
        ast.unparse(call.func).rpartition(".")[0]
        for call in calls_in(body)
        if called_name(call).startswith(("put", "append", "heappush"))
    }
    return any(
        _TAKES.fullmatch(called_name(call))
        and not (called_name(call) == "get" and (call.args or call.keywords))
        and not (called_name(call).startswith("read") and any(map(_is_pause, body)))  # as `tail -f`
        and ast.unparse(call.func).rpartition(".")[0] not in refilled
        for call in calls_in(list(walk([loop.test, *plain])))
    )
