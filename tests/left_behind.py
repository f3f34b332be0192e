"""Writing the logs and dumps that an NCCL job leaves, for the tests that have no GPU."""

import json
import pickle
from pathlib import Path

import pytest

import hangscope

SHARED = Path(__file__).parents[2] / "shared"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="needs the shared data")
TORCH = "/env/lib/python3.12/site-packages/torch"


def bug_report(opening):
    """Return the shared copy of the public bug report that has these words near its start."""
    texts = SHARED.glob("*/*.txt")
    (found,) = (path for path in texts if opening in path.read_text(errors="replace")[:400])
    return found


def blames(*paths, **options):
    """The status, and each finding's code and culprits."""
    analysis = hangscope.analyze(paths, **options)
    found = [(f["code"], [c["rank"] for c in f["culprits"]]) for f in analysis.findings]
    return analysis.status, *found


def timeout(rank, number=58, operation="ALLREDUCE", *, size=64, group=0, member=None, torch=2.8):
    member = rank if member is None else member
    name = "(default_pg)" * (group == 0)
    if torch < 2.2:
        return (
            f"[E ProcessGroupNCCL.cpp:828] [Rank {member}] Watchdog caught collective operation "
            f"timeout: WorkNCCL(SeqNum={number}, OpType={operation}, Timeout(ms)=1800000) ran for "
            "1800421 milliseconds before timing out.\n"
        )
    head = f"[rank{rank}]:[E312 09:14:07.{rank:09} ProcessGroupNCCL.cpp:689]"
    counts = f"last enqueued NCCL work: {number}, last completed NCCL work: {number - 1}"
    if torch < 2.5:
        progress = f"[PG {group} {name} Rank {member}] Timeout at NCCL work: {number}, {counts}."
    else:
        progress = (
            f"[PG ID {min(group, 1)} PG GUID {group}{name} Rank {member}]  failure detected by "
            f"watchdog at work sequence id: {number} PG status: {counts.replace('NCCL ', '')}"
        )
    return (
        f"{head} [Rank {member}] Watchdog caught collective operation timeout: WorkNCCL(SeqNum="
        f"{number}, OpType={operation}, NumelIn={size}, NumelOut={size}, Timeout(ms)=600000) ran "
        f"for 600021 milliseconds before timing out.\n{head} {progress}\n"
    )


def timeouts(ranks, *arguments, **options):
    return "".join(timeout(rank, *arguments, **options) for rank in ranks)


def dump_signal(rank, enqueued, completed):
    return (
        f"[rank{rank}]:[E312 09:14:08.1 ProcessGroupNCCL.cpp:1914] [PG ID 0 PG GUID 0(default_pg) "
        f"Rank {rank}] Received a dump signal due to a collective timeout from  rank 0 and we will "
        f"try our best to dump the debug info. Last enqueued NCCL work: {enqueued}, last completed "
        f"NCCL work: {completed}.This is most likely caused by incorrect usages of collectives\n"
    )


def traceback(rank, error, line=41, call=None):
    lines = [
        "Traceback (most recent call last):",
        '  File "/srv/train.py", line 90, in <module>',
        "    main()",
        f'  File "/srv/train.py", line {line}, in main',
        f"    dist.{call}" if call else "    batch = load(step)",
    ]
    if call:
        function = call.partition("(")[0]
        lines += [f'  File "{TORCH}/distributed/distributed_c10d.py", line 2810, in {function}']
        lines += ["    work.wait()"]
    prefix = "" if rank is None else f"[rank{rank}]: "
    return "".join(f"{prefix}{text}\n" for text in (*lines, error))


def torchrun_ends(count, failed, status=-6, *, first=0, host="node1", launcher=900):
    """Of the `count` ranks from `first` on, `failed` has ended and the others are told to."""
    head = f"312 09:14:20.000000 {launcher} torch/distributed/elastic/multiprocessing/api.py:897]"
    local, pid = failed - first, launcher + 100 + failed - first
    closing = [launcher + 100 + index for index in range(count) if index != local]
    return "".join(f"W0{head} Sending process {p} closing signal SIGTERM\n" for p in closing) + (
        f"E0{head} failed (exitcode: {status}) local_rank: {local} (pid: {pid}) of binary: python\n"
        "Root Cause (first observed failure):\n[0]:\n  time      : 2026-03-12_09:14:20\n"
        f"  host      : {host}\n  rank      : {failed} (local_rank: {local})\n"
        f"  exitcode  : {status} (pid: {pid})\n  error_file: <N/A>\n"
    )


class Dumps:
    """The Flight Recorder dumps of a job. `groups` gives each group's ranks, by its name."""

    def __init__(self, size, groups=(), backend="nccl"):
        self.backend = backend
        self.groups = {"0": list(range(size)), **dict(groups)}
        self.entries = {rank: [] for rank in range(size)}
        self._counts = {}

    def issue(self, ranks, operation="all_reduce", group="0", state="completed", size=64):
        for rank in ranks:
            self._add(rank, operation, group, state, size, is_p2p=False)
        return self

    def transfer(self, rank, *parts, group="0", state="scheduled"):
        """`parts` are such as `("send", 1)`. Several make a batch."""
        order = self.groups[group]
        for index, (name, peer) in enumerate(parts):
            text = (
                f"{name} {order.index(rank)}{'->' if name == 'send' else '<-'}{order.index(peer)}"
            )
            own = "scheduled" if len(parts) > 1 else state
            self._add(rank, text, group, own, 64, is_p2p=True, counts=index == 0)
        if len(parts) > 1:
            self._add(rank, "coalesced", group, state, 0, is_p2p=False, counts=False)
        return self

    def _add(self, rank, name, group, state, size, *, is_p2p, counts=True):
        numbers = self._counts.setdefault((rank, group), [0, 0])
        numbers[is_p2p] += counts
        self.entries[rank].append(
            {
                "record_id": len(self.entries[rank]),
                "pg_id": list(self.groups).index(group),
                "process_group": (group, "undefined"),
                "collective_seq_id": numbers[0],
                "p2p_seq_id": numbers[1],
                "profiling_name": f"{self.backend}:{name}",
                "time_created_ns": len(self.entries[rank]),
                "input_sizes": [[size]],
                "input_dtypes": ["Float"],
                "state": state,
                "retired": state == "completed",
                "is_p2p": is_p2p,
                "frames": [{"name": "step", "filename": "/srv/train.py", "line": 7}],
            }
        )

    def document(self, rank, keep=2000):
        return {
            "version": "2.9",
            "pg_config": {
                name: {"name": name, "desc": "", "ranks": str(ranks)}
                for name, ranks in self.groups.items()
                if rank in ranks and self.backend == "nccl"
            },
            "entries": self.entries[rank][-keep:],
        }

    def write(self, folder, name="trace_{}", *, without=(), as_json=False, keep=2000):
        for rank in self.entries.keys() - set(without):
            document, path = self.document(rank, keep), folder / name.format(rank)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(
                json.dumps(document).encode() if as_json else pickle.dumps(document, 2)
            )
        return folder
