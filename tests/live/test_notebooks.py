"""A real IPython kernel, as Jupyter starts one."""

import re

import pytest

CLIENT = """
    from jupyter_client import KernelManager
    manager = KernelManager(transport="ipc", ip="kernel"); manager.start_kernel()
    client = manager.client(); client.start_channels(); client.wait_for_ready(120)
    for cell in sys.argv[1:-1]:
        client.execute_interactive(cell)
    client.execute(sys.argv[-1]); time.sleep(1)
    print("kernel", manager.provisioner.pid, "is ready", flush=True); time.sleep(10**5)
"""
IMPORTS = "import asyncio, threading, time"


@pytest.fixture
def kernel(script, tmp_path):
    def diagnose(*cells):
        job = script(CLIENT, *cells, env={"IPYTHONDIR": str(tmp_path)})
        return job.diagnose(pid=re.search(r"kernel (\d+)", job.output)[1])

    return diagnose


@pytest.mark.quick_variants("with")
@pytest.mark.parametrize(
    "cell",
    [
        "with (lock := threading.Lock()):\n    lock.acquire()",
        "async with (lock := asyncio.Lock()):\n    await lock.acquire()",
    ],
)
def test_a_stuck_cell_is_named_with_its_line(kernel, cell):
    verdict = kernel(IMPORTS, cell)
    (culprit,) = verdict.cause["culprits"]
    assert verdict.cause["summary"].startswith("cell 2 waits for `lock`"), verdict
    assert (culprit["file"].rpartition("/")[2], culprit["line"]) == ("In[2]", 2)
    assert verdict.gaps == ""


@pytest.mark.long
@pytest.mark.parametrize(
    ("cell", "status"),
    [
        ("threading.Event().wait()", "inconclusive"),
        ("await asyncio.Queue().get()", "inconclusive"),
        ("sum(i for i in range(10**12))", "healthy"),
        ("pass", "healthy"),
    ],
)
def test_a_kernel_is_idle_only_between_cells(kernel, cell, status):
    verdict = kernel(IMPORTS, cell)
    assert verdict.status == status, verdict
    assert ("cell 2" in verdict.json["summary"]) == (cell != "pass"), verdict
