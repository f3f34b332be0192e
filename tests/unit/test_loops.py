"""What a loop's source says of whether it works, waits or can end."""

import pytest
from msgspec.structs import replace

from hangscope.collectors.outline import Outline

TRY = "try:\n        connect(); break\n    except OSError:\n        time.sleep(1)"


@pytest.mark.parametrize(
    ("header", "body", "expected"),
    [
        ("while True", "print('alive'); time.sleep(1)", {"endless", "only_waits"}),
        ("while not state.done", "time.sleep(1)", {"only_waits"}),
        (
            "while not os.path.exists(p)",
            "time.sleep(1)",
            {"only_waits", "retries", "tests_outside"},
        ),
        ("while True", TRY, {"retries", "tests_outside"}),
        ("for attempt in range(9)", TRY, {"retries", "tests_outside"}),
        ("while step < steps", "train(); step += 1", {"is_bounded"}),
        ("while time.time() < end", "train()", {"is_bounded"}),
        ("while True", "handle(requests.get())", {"endless", "is_bounded"}),
        ("while True", "task = tasks.get(); tasks.put(task)", {"endless"}),
    ],
)
def test_kinds_of_loop(header, body, expected):
    (loop,) = Outline(f"{header}:\n    {body}\n".encode()).site(2, "<module>").blocks
    traits = ("endless", "only_waits", "retries", "tests_outside", "is_bounded")
    assert {trait for trait in traits if getattr(loop, trait)} == expected


@pytest.mark.parametrize(
    ("body", "steps"),
    [("done += stride", ["stride"]), ("done += stride; stride = pick()", None), ("work()", [])],
)
def test_what_alone_can_change_its_test(body, steps):
    (loop,) = Outline(f"while done < size:\n    {body}\n".encode()).site(2, "<module>").blocks
    assert loop.steps == steps


def site(source, line=2):
    return Outline(source.encode()).site(line, "<module>")


@pytest.mark.parametrize(
    "source",
    [
        "while done < size:\n    work(); done = done + stride",
        "while done < size:\n    work(); done: int = stride + done",
        "while True:\n    if done >= size: break\n    work(); done += stride",
        "while 1:\n    if not done < size: break\n    work(); done += stride",
        "while True:\n    if done < size: work(); done += stride\n    else: break",
    ],
)
def test_spelling_does_not_change_a_loop(source):
    (plain,) = site("while done < size:\n    work(); done += stride").blocks
    assert replace(site(source).blocks[0], end=plain.end) == plain


@pytest.mark.parametrize(
    ("source", "retries"),
    [
        (f"for step in range(9):\n    {TRY}", True),
        ("for n in count():\n    try: connect()\n    except OSError: continue\n    break", True),
        ("for n in count():\n    with suppress(OSError): connect(); break", True),
        ("for n in count():\n    if ask(): break\n    print(n); time.sleep(n)", True),
        ("while not up:\n    try: connect(); up = True\n    except OSError: n += 1", True),
        ("for n in count():\n    if diverges(): raise Error\n    train(); time.sleep(1)", False),
        ("for attempt in jobs:\n    if run(attempt): break\n    time.sleep(1)", False),
        ("for n in jobs:\n    try:\n        if run(n): break\n    except OSError: pass", False),
    ],
)
def test_a_loop_retries_by_its_shape_and_not_by_its_names(source, retries):
    assert site(source).blocks[0].retries is retries


def test_a_function_is_known_by_what_it_is_and_not_by_its_name():
    loop = "while not state.done:\n    {}(1)\n"
    assert site(loop.format("nap") + "from time import sleep as nap").blocks[0].only_waits
    assert not site(loop.format("sleep") + "def sleep(n): train(n)").blocks[0].pauses
    assert not site(loop.format("is_ready")).blocks[0].only_waits


def test_a_line_can_store_only_what_its_own_loop_does():
    source = """\
for batch in loader:
    trainer.advance(); count(); losses.append(1)
ticks = 0
def monitor():
    global ticks
    ticks += 1
def count():
    global seen
    seen += 1; own = seen
class Trainer:
    def advance(self):
        self.state["step"] += 1; self.ticks = 0
"""
    assert set(site(source).stores) == {"batch", "trainer.state.step", "seen", "losses.#"}
    assert site(source, 3).stores == []


@pytest.mark.parametrize(
    ("before", "tests_rank"),
    [
        ("me = dist.get_rank()", True),
        ("me = int(os.environ['LOCAL_RANK'])", True),
        ("jax.distributed.initialize(process_id=me)", True),
        ("me = count_steps(rank_list)", False),
    ],
)
def test_a_rank_is_known_by_where_it_comes_from(before, tests_rank):
    (branch,) = site(f"{before}\nif me % 2 == 0:\n    save()", 3).blocks
    assert (branch.tests_rank, branch.periodic) == (tests_rank, not tests_rank)


@pytest.mark.parametrize(
    ("source", "purpose"),
    [
        ("pass\nthreading.Event().wait()", "park"),
        ("forever = threading.Event()\nforever.wait()", "park"),
        ("done = threading.Event()\ndone.wait()\nstart(done)", ""),
        ("from signal import pause as rest\nrest()", "park"),
        ("pass\nanswer = input()", "prompt"),
        ("pass\nrows = read_input()", ""),
    ],
)
def test_the_purpose_of_a_line(source, purpose):
    assert site(source).purpose == purpose
