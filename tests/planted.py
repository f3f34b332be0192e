"""Real jobs with a planted delay, and what should be said of each."""

import json
import os
import pickle
import random
import shutil
from typing import NamedTuple

from harness import JOBS, PYTHON, Verdict, hangscope, meeting_point, wait_until

SLOW = ("sleep", "spin", "loader", "seldom", "garbage", "buckets", "groups", "stage", "handle")
HEALTHY = ("turns", "chance", "slight", "crowded", "balanced stages", "overlapped")
_MARKS = {"spin": "# spin", "loader": "# loader", "garbage": "# garbage"}


class Plan(NamedTuple):
    kind: str
    size: int = 3
    late: int = 1
    base: float = 0.2
    delay: float = 0.1
    onset: int = 0
    steps: int = 24

    @classmethod
    def drawn(cls, kind, seed):
        chance = random.Random(f"{kind} {seed}")
        size = 4 if kind in ("groups", "stage", "balanced stages") else chance.choice([2, 3, 4])
        base = chance.choice([0.03, 0.1, 0.2, 0.4])
        share = chance.choice([0.2, 0.3, 0.5, 1, 2])
        share = {"slight": 0.05, "crowded": 0, "balanced stages": 0}.get(kind, share)
        steps = max(16, int(3 / base))
        return cls(
            kind, size, chance.randrange(size), base, base * share, chance.choice([0, 10]), steps
        )

    @property
    def slowdown(self):
        return 1 + self.delay / self.base

    @property
    def culprits(self):
        stage = [rank for rank in range(4) if rank // 2 == self.late // 2]
        return [] if self.kind in HEALTHY else stage if self.kind == "stage" else [self.late]

    def start(self, job):
        shutil.copy(JOBS / "paced.py", job.script)
        (job.folder / "dumps").mkdir()
        command = [PYTHON, JOBS / "fork_ranks.py", job.script, self.size]
        variables = {"PLAN": json.dumps(self._asdict()), **meeting_point()}
        return job.start(command, variables).wait_ready(self.size, 200)

    def line(self, job):
        mark, lines = _MARKS.get(self.kind, "# sleep"), job.script.read_text().splitlines()
        return next(number for number, text in enumerate(lines, 1) if mark in text)

    def dumped(self, job, skews=()):
        """`skews` are added to the ranks' clocks, in seconds."""
        (job.folder / "dump").touch()
        paths = [job.folder / "dumps" / f"trace_{rank}" for rank in range(self.size)]
        wait_until(
            lambda: all(p.exists() and p.read_bytes().endswith(b".") for p in paths), "dumps"
        )
        for path, skew in zip(paths, skews, strict=False):
            document, status = pickle.loads(path.read_bytes()), path.stat()
            for entry in document["entries"]:
                for name in (name for name in entry if name.startswith("time_") and entry[name]):
                    entry[name] += int(skew * 1e9)
            path.write_bytes(pickle.dumps(document, 2))
            os.utime(path, (status.st_atime, status.st_mtime + skew))
        return Verdict(hangscope("analyze", job.folder / "dumps", "--json"))


def blamed(verdict):
    return [culprit["rank"] for finding in verdict.findings for culprit in finding["culprits"]]
