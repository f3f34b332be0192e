"""asyncio's tasks, as each Python lays them out, and in great numbers."""

from dataclasses import replace

import pytest
from catalogue import case as cases
from catalogue import tasks
from harness import hangscope, interpreter

BY_NAME = {case.name.removeprefix("asyncio: "): case for case in tasks.PLAIN}


@pytest.mark.quick_variants("two locks in opposite orders-13")
@pytest.mark.parametrize("minor", [9, 10, 12, 13, 14, 15])
@pytest.mark.parametrize(
    "name",
    [
        "two locks in opposite orders",
        "a consumer that died",
        pytest.param("an executor's thread that deadlocks", marks=pytest.mark.long),
        pytest.param("a threading lock across an await", marks=pytest.mark.long),
        pytest.param("a handler that deadlocks under its client", marks=pytest.mark.long),
        pytest.param("a timer that will set the event", marks=pytest.mark.long),
    ],
)
def test_on_every_python(new_job, monkeypatch, minor, name):
    if (python := interpreter(minor)) is None:
        pytest.skip(f"needs Python 3.{minor}")
    monkeypatch.setattr(cases, "PYTHON", python)
    job = BY_NAME[name].start(new_job())
    verdict = job.diagnose()
    assert BY_NAME[name].judge(verdict) == "right", verdict


@pytest.mark.extended
def test_a_deadlock_is_found_among_ten_thousand_tasks(new_job):
    case = BY_NAME["two locks in opposite orders"]
    crowd = "crowd = [asyncio.create_task(asyncio.sleep(10**4)) for _ in range(10_000)]; a, b ="
    job = replace(case, program=case.program.replace("a, b =", crowd), settle=1).start(new_job())
    verdict = job.diagnose()
    assert (case.judge(verdict), verdict.gaps) == ("right", ""), verdict
    (process,) = job.saved_processes()
    counts = [1 + t["task"].get("omitted", 0) for t in process["threads"] if "task" in t]
    assert len(counts) < 200 and sum(counts) == 10_004


def test_what_a_task_is_called_or_died_of_is_masked(script):
    job = script("""
        import asyncio
        async def serve(done):
            raise ValueError("password=" + "hunter" + "2hunter2"); done.set()
        async def main():
            done = asyncio.Event()
            task = asyncio.create_task(serve(done), name="token=" + "hunter" + "2hunter2")
            ready(); await done.wait()
        asyncio.run(main())
    """)
    verdict = job.diagnose()
    assert verdict.cause["code"] == "worker-lost"
    shown = [job.saved_processes(), hangscope("analyze", job.out, "--format", "html").stdout]
    assert all("ValueError" in str(text) and "hunter2" not in str(text) for text in shown)
