"""What decides whether a line runs, going by its source."""

import textwrap

import pytest

from hangscope.collectors.outline import Outline


def guards(program):
    """Each guard of the line with `sync(`, as its kind and its operands."""
    lines = textwrap.dedent(program).splitlines()
    line = next(number for number, text in enumerate(lines, 1) if "sync(" in text)
    found = Outline("\n".join(lines).encode()).guards.of(line, ["sync"])
    return [(guard.kind, [operand.path for operand in guard.operands]) for guard in found]


@pytest.mark.parametrize(
    ("program", "expected"),
    [
        ("if a.b['c']:\n    sync()", [("if", ["a.b['c']"])]),
        ("if a:\n    pass\nelse:\n    sync()", [("if", ["a"])]),
        ("if a:\n    pass\nsync()", []),
        ("ok and sync()", [("if", ["ok"])]),
        ("sync([x for x in xs])", [("argument", ["x", "xs"])]),
        ("[sync() for x in xs]", [("for", ["xs"])]),
        ("match mode:\n    case 1:\n        sync()", [("if", ["mode"])]),
        ("if hasattr(a, 'b') or c.get('d'):\n    sync()", [("if", ["a.b", "c['d']"])]),
        ("def f():\n    if a:\n        return\n    sync()", [("return", ["a"])]),
        ("def f():\n    sync()\n    if a:\n        return", []),
        ("while True:\n    sync()\n    if a:\n        break", [("break", ["a"])]),
        ("while True:\n    sync()\n    if a:\n        continue", []),
        ("for x in xs:\n    if x:\n        break\nsync()", []),
        (
            "while True:\n    if a:\n        n += 1\n        continue\n    sync()",
            [("continue", ["a", "n"])],
        ),
        ("try:\n    sync()\nexcept OSError:\n    failures += 1", [("try", ["failures"])]),
        ("try:\n    sync()\nexcept OSError:\n    raise", []),
        ("n = len(a.b)\nif n:\n    sync()", [("if", ["n", "a.b"])]),
        ("ok = False\nif a:\n    ok = True\nif ok:\n    sync()", [("if", ["ok", "a"])]),
    ],
)
def test_finds_each_way_to_miss_a_call(program, expected):
    assert guards(program) == expected


def test_follows_a_method_of_the_same_file_into_its_object():
    assert guards("""
        class Pool:
            def is_full(this):
                left = this.size - this.used
                return left < RESERVE
        class Scheduler:
            def step(self):
                if self.pool.is_full():
                    sync()
    """) == [("if", ["self.pool", "self.pool.size", "self.pool.used", "RESERVE"])]
