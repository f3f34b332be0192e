"""Plant delays in real jobs, and count how often `attach` and `analyze` name the rank and cost."""

from __future__ import annotations

import argparse
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from harness import Job, Verdict
from planted import HEALTHY, SLOW, Plan, blamed

# A dump does not show where a handle is awaited; nor, before torch 2.15, gloo's transfers.
UNRECORDED = ("stage", "balanced stages", "handle", "overlapped")


def judge(plan: Plan, verdict: Verdict) -> str:
    """The cost is right within a fifth of the time that is lost."""
    if (named := blamed(verdict)) != plan.culprits:
        return "wrong culprit" if named else "missed"
    if not named:
        return verdict.status
    found = (verdict.json["pace"] or {"slowdown": 1})["slowdown"]
    return "right" if abs(found - plan.slowdown) <= (plan.slowdown - 1) / 5 else "cost is off"


def trial(plan: Plan) -> list[tuple[str, str, str]]:
    with tempfile.TemporaryDirectory() as folder:
        job = Job(Path(folder))
        try:
            verdicts = {"attach": plan.start(job).diagnose()}
            if plan.kind not in UNRECORDED:
                verdicts["dumps"] = plan.dumped(job)
            results = {how: judge(plan, verdict) for how, verdict in verdicts.items()}
            odd = [v.json["summary"] for h, v in verdicts.items() if v.status == "hang"]
            if blamed(live := verdicts["attach"]):
                is_there = live.findings[0]["culprits"][0]["line"] == plan.line(job)
                results["line"] = "right" if is_there else "missed"
        finally:
            job.end()
    costs = [(verdict.json["pace"] or {}).get("slowdown") for verdict in verdicts.values()]
    print(tuple(plan), f"{plan.slowdown:.2f}", costs, results, *odd, flush=True)
    return [("slow" if plan.culprits else "healthy", *pair) for pair in results.items()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", default=[*SLOW, *HEALTHY])
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--jobs", type=int, default=2, help="at once")
    given = parser.parse_args()
    plans = [Plan.drawn(kind, seed) for seed in given.seeds for kind in given.kinds]
    with ThreadPoolExecutor(given.jobs) as pool:
        counts = Counter(result for results in pool.map(trial, plans) for result in results)
    for result, count in sorted(counts.items()):
        print(f"{', '.join(result)}: {count}")


if __name__ == "__main__":
    main()
