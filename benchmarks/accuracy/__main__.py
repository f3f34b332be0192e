"""Run programs whose truth is known, and count hangscope's right and wrong answers."""

from __future__ import annotations

import argparse
import re
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "tests"))

from catalogue import CASES, Case, actors, hidden, lookalikes, services, tasks
from catalogue.generated import generate
from harness import Job, hangscope, watchdog

_TIMEOUT, _PATIENCE = 4, 30
WATCHED = [
    *hidden.CASES,
    *lookalikes.CASES,
    *(c for m in (tasks, services, actors) for c in m.CASES if c.code),
]


def attached(case: Case, job: Job) -> str:
    return case.judge(case.start(job).diagnose())


def watched(case: Case, job: Job) -> str:
    case.start(job, watchdog("--timeout", _TIMEOUT, "--on-stall", "kill", "--grace", 1))
    try:
        exit_code = job.started[0].wait(_PATIENCE)
    except subprocess.TimeoutExpired:
        exit_code = None
    if case.code is None:
        is_alarmed = "hang[" in job.output
        assert exit_code in (0, 124), job.output
        return "killed" if exit_code else "false alarm" if is_alarmed else "right"
    if not job.incidents:
        return "called healthy"
    result = case.judge(verdict := job.latest_incident())
    return (
        "left running"
        if result == "right" and verdict.status == "hang" and exit_code != 124
        else result
    )


def outcome(case: Case, folder: Path, options: argparse.Namespace) -> str:
    job = Job(folder / re.sub(r"\W+", "-", case.name))
    try:
        result = (watched if options.watchdog else attached)(case, job)
        is_shown = options.verbose or result != "right"
        report = hangscope("analyze", job.out).stdout if is_shown else ""
    except AssertionError as error:
        result, report = "did not run", f"{error}\n"
    finally:
        job.end()
    print(f"{result:16}{case.name}\n{report}", end="", flush=True)
    return result


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="run only the cases whose names have one of these")
    parser.add_argument("--generated", type=int, metavar="N", help="N seeds, not the catalogue")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--watchdog", action="store_true", help="under `run --on-stall kill`")
    parser.add_argument("--keep", type=Path, help="leave the programs, logs and bundles here")
    parser.add_argument("--verbose", action="store_true", help="show every report")
    parser.add_argument("--jobs", type=int, default=3)
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    seeds = range(options.first_seed, options.first_seed + (options.generated or 0))
    cases = [generate(seed, lookalikes.SECONDS if options.watchdog else 60) for seed in seeds]
    # The catalogue's other healthy programs never end.
    cases = cases or (WATCHED if options.watchdog else CASES)
    cases = [c for c in cases if c.can_run and any(w in c.name for w in options.words or [""])]
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(options.jobs) as pool:
        folder = (options.keep or Path(scratch)).resolve()
        results = list(pool.map(lambda case: outcome(case, folder, options), cases))
    for kind, is_hung in (("hung", True), ("healthy", False)):
        pairs = zip(cases, results, strict=True)
        counts = Counter(result for case, result in pairs if bool(case.code) == is_hung)
        tally = ", ".join(f"{count} {result}" for result, count in counts.most_common())
        print(f"{counts.total()} {kind} programs: {tally}")
    sys.exit(any(result not in ("right", "undecided") for result in results))


main()
