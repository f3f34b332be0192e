"""Comparing what is read from a rank's memory with torch's own dump of it."""

import pickle

from harness import JOBS, meeting_point

from hangscope.memory.objects import Interpreter
from hangscope.memory.process import ProcessMemory
from hangscope.plugins.torch.read import read_world
from hangscope.plugins.torch.read_operations import OperationReader

FIELDS = """record_id pg_id profiling_name collective_seq_id p2p_seq_id is_p2p input_sizes
input_dtypes output_sizes output_dtypes state retired time_created_ns""".split()  # noqa: SIM905


def start_recorded(job, python, backend, rounds, env=()):
    point = {**meeting_point(), "WORLD_SIZE": "2", **dict(env)}
    for rank in "01":
        job.start([*python, JOBS / "recorded.py", backend, rounds], {**point, "RANK": rank})
    return job.wait_ready(2, 300)


def read_entries(pid):
    with ProcessMemory(pid) as memory:
        python = Interpreter(memory)
        return [
            {
                **{field: getattr(entry, field) for field in FIELDS},
                "process_group": tuple(entry.process_group),
                "frames": [(f.file, f.line) for f in recorder.stack_of(entry, {})],
            }
            for recorder in OperationReader(python).recorders(read_world(python).groups.values())
            for entry in recorder.entries(None)
        ]


def dumped_entries(job, pid):
    return [
        {
            **{field: entry[field] for field in (*FIELDS, "process_group")},
            "frames": [(f["filename"], f["line"]) for f in entry["frames"][::-1]],
        }
        for entry in pickle.loads((job.folder / f"dump{pid}").read_bytes())
    ]


def assert_read_as_dumped(job):
    for process in job.started:
        dumped = dumped_entries(job, process.pid)
        assert dumped, job.output
        assert read_entries(process.pid) == dumped
