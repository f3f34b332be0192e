"""A stuck program gets the same status, whatever its names and however it is spelled."""

import ast
import random
import textwrap
from dataclasses import replace

import pytest
from catalogue import progress
from catalogue.case import NO_CAUSE, Case

POLLING = Case(
    "a loop that polls a service",
    NO_CAUSE,
    """
    import json
    def ask():
        return json.loads('{"state": "pending"}')
    def main():
        asked = 0
        while ask()["state"] != "done":
            asked += 1
            time.sleep(0.1)
    ready()
    main()
    """,
)
SPINNING = Case(
    "a loop that spins on a flag",
    "busy-loop",
    """
    class Loader:
        loaded = False
    def await_data(loader):
        while not loader.loaded:
            pass
    ready()
    await_data(Loader())
    """,
)
# The status of each program as it is written here, and whether `make test` has time for it.
PROGRAMS = [
    (progress.STRIDE, "hang", True),
    (progress.RETRIES, "inconclusive", True),
    (progress.DEADLOCK_BESIDE_COUNTER, "hang", True),
    (POLLING, "inconclusive", True),
    (SPINNING, "hang", False),
    (progress.ATTRIBUTE_STRIDE, "inconclusive", False),
    (progress.BUSY_RETRIES, "inconclusive", False),
    (progress.ALTERNATING, "inconclusive", False),
    (progress.POLLING_BESIDE_COUNTER, "inconclusive", False),
    (progress.FUTURE_BESIDE_SERVER, "inconclusive", False),
]
# Names that suggest progress, attempts, ranks or a library's function, whatever they stand for.
NAMES = """
    step global_step epoch iteration batch_idx attempt retries _ rank i n is_ready should_stop
    has_data train_done sleep wait poll get read append monotonic exists pause zq
""".split()  # noqa: SIM905


class Respeller(ast.NodeTransformer):
    """Renames all that a program defines, and rewrites its statements to the same effect."""

    def __init__(self, tree, seed):
        self.chance = random.Random(seed)
        nodes = list(ast.walk(tree))
        members = {n for c in nodes if isinstance(c, ast.ClassDef) for n in c.body}
        attributes = {n.attr for n in nodes if isinstance(n, ast.Attribute)}
        own = {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
        own |= {n.arg for n in nodes if isinstance(n, ast.arg)} - {"self"}
        own |= {n.name for n in nodes if isinstance(n, ast.FunctionDef)}
        self.members = {
            getattr(n, "id", getattr(n, "name", None)) for m in members for n in _defined(m)
        } & attributes
        self.names = dict(zip(sorted(own), self.chance.sample(NAMES, len(own)), strict=True))

    def generic_visit(self, node):
        for field in ("id", "arg", "name"):
            is_variable = isinstance(node, (ast.Name, ast.arg, ast.FunctionDef))
            if is_variable and getattr(node, field, None) in self.names:
                setattr(node, field, self.names[getattr(node, field)])
        if isinstance(node, ast.Attribute) and node.attr in self.members:
            node.attr = self.names[node.attr]
        if isinstance(node, ast.Global):
            node.names = [self.names[name] for name in node.names]
        return super().generic_visit(node)

    def visit_AugAssign(self, node):
        self.generic_visit(node)
        return self._addition(node.target, node.value) if isinstance(node.op, ast.Add) else node

    def visit_Assign(self, node):
        self.generic_visit(node)
        match node.value:
            case ast.BinOp(left, ast.Add(), step) if _text(left) == _text(node.targets[0]):
                return self._addition(left, step)
        return node

    def _addition(self, target, step):
        forms = ["{0} += {1}", "{0} = {0} + {1}", "{0} = {1} + {0}", "{0}: int = {0} + {1}"]
        is_plain = isinstance(target, ast.Attribute)  # a global cannot be annotated
        form = self.chance.choice(forms if is_plain else forms[:3])
        return ast.parse(form.format(_text(target), _text(step))).body[0]

    def visit_While(self, node):
        self.generic_visit(node)
        if isinstance(node.test, ast.Constant):
            return ast.While(ast.Constant(self.chance.choice([1, True])), node.body, [])
        leaving = ast.If(ast.UnaryOp(ast.Not(), node.test), [ast.Break()], [])
        staying = ast.If(node.test, node.body, [ast.Break()])
        body = self.chance.choice([[leaving, *node.body], [staying]])
        return self.chance.choice([node, *[ast.While(ast.Constant(True), body, [])] * 3])

    def visit_Try(self, node):
        self.generic_visit(node)
        if not isinstance(node.body[-1], ast.Break):
            return node
        leaving = node.body.pop()
        if self.chance.random() < 0.5:
            node.orelse = [leaving]
            return node
        node.handlers[0].body.append(ast.Continue())
        return [node, leaving]


def _defined(member):
    return [member] if isinstance(member, ast.FunctionDef) else ast.walk(member)


def _text(node):
    return ast.unparse(node)


def respelled(case, seed):
    tree = ast.parse(textwrap.dedent(case.program))
    tree = Respeller(tree, f"{case.name} {seed}").visit(tree)
    return replace(case, program=ast.unparse(ast.fix_missing_locations(tree)) + "\n")


@pytest.mark.parametrize(
    ("case", "status", "seed"),
    [
        pytest.param(
            case,
            status,
            seed,
            id=f"{case.slug}-{seed}",
            marks=[] if is_quick and seed == 1 else pytest.mark.long,
        )
        for case, status, is_quick in PROGRAMS
        for seed in range(5)
    ],
)
def test_a_respelled_program_keeps_its_status(new_job, case, status, seed):
    """Seed 0 stands for the program as it is written."""
    case = respelled(case, seed) if seed else case
    assert case.start(new_job()).diagnose().status == status, case.program
