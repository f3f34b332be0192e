"""Run every program of the catalogue, attach to it, and count the right and wrong answers."""

from __future__ import annotations

import argparse
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "tests"))

from catalogue import CASES, Case
from harness import Job, hangscope


def outcome(case: Case, verbose: bool) -> str:
    with tempfile.TemporaryDirectory() as folder:
        job = Job(Path(folder))
        try:
            result = case.judge(job, case.start(job).diagnose())
            report = hangscope("analyze", job.out).stdout if verbose or result != "right" else ""
        except AssertionError as error:
            result, report = "did not run", f"{error}\n"
        finally:
            job.end()
    print(f"{result:14}{case.name}\n{report}", end="", flush=True)
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="run only the cases whose names have one of these")
    parser.add_argument("--verbose", action="store_true", help="show every report")
    parser.add_argument("--jobs", type=int, default=3)
    options = parser.parse_args()
    cases = [c for c in CASES if c.can_run and any(w in c.name for w in options.words or [""])]
    with ThreadPoolExecutor(options.jobs) as pool:
        results = list(pool.map(lambda case: outcome(case, options.verbose), cases))
    hung = Counter(result for case, result in zip(cases, results, strict=True) if case.code)
    healthy = Counter(result for case, result in zip(cases, results, strict=True) if not case.code)
    print(f"\nright cause    {hung['right']} of {hung.total()} hung programs")
    print(f"wrong culprit  {hung['wrong culprit']} of {hung.total()}")
    print(f"false alarm    {healthy['false alarm']} of {healthy.total()} healthy programs")
    sys.exit(any(result != "right" for result in results))


main()
