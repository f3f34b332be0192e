import signal

import pytest
from accelerators import build_library
from harness import JOBS, JOINED, PYTHON, READY, TORCH, Job, meeting_point
from hypothesis import settings

settings.register_profile("quick", derandomize=True, max_examples=150, deadline=None, database=None)
settings.load_profile("quick")
# A shell starts a background command with Ctrl+C ignored, which the jobs here would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_configure(config):
    for marker in (
        "extended: one of the `long` tests that `make test-extended` runs, and so CI",
        "quick_variants(*starts): the variants whose ids start otherwise are `extended`",
    ):
        config.addinivalue_line("markers", marker)


@pytest.hookimpl(tryfirst=True)  # before `-m` chooses
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("long"):
            continue
        quick = item.get_closest_marker("quick_variants")
        if quick and not item.callspec.id.startswith(quick.args):
            item.add_marker("extended")
        if item.get_closest_marker("extended"):
            item.add_marker("long")


@pytest.fixture
def new_job(tmp_path):
    jobs = []

    def make():
        jobs.append(Job(tmp_path / f"job{len(jobs)}"))
        return jobs[-1]

    yield make
    for job in jobs:
        job.end()


@pytest.fixture
def ranks(new_job):
    """Runs a program on gloo ranks. Each has `rank` and a tensor `x`, and calls `ready()`."""

    def start(program, count=3, *, prelude=JOINED, prefix=(), env=(), ready=None):
        job = new_job().write(program, READY + TORCH + prelude)
        command = [*prefix, PYTHON, JOBS / "fork_ranks.py", job.script, count]
        return job.start(command, {**meeting_point(), **dict(env)}).wait_ready(ready or count)

    return start


@pytest.fixture
def script(new_job):
    """Runs a plain Python program, which calls `ready()`."""

    def start(program, *arguments, ready=1, python=PYTHON, prefix=(), **options):
        job = new_job().write(program)
        return job.start([*prefix, python, "train.py", *arguments], **options).wait_ready(ready)

    return start


@pytest.fixture
def c_library(tmp_path):
    def build(source, name="libstandin.so"):
        return build_library(source, tmp_path / name)

    return build
