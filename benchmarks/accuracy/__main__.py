"""Run programs whose truth is known, and count hangscope's right and wrong answers."""

from __future__ import annotations

import argparse
import subprocess
import sys
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "tests"))

from catalogue import CASES, Case, actors, hidden, lookalikes, services, tasks, trial
from catalogue.generated import generate
from harness import Job, hangscope

_PATIENCE = 30
WATCHED = [
    *hidden.CASES,
    *lookalikes.CASES,
    *(c for m in (tasks, services, actors) for c in m.CASES if c.code),
]


def watched(case: Case, job: Job) -> str:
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
    is_left = result == "right" and verdict.status == "hang" and exit_code != 124
    return "left running" if is_left else result


def outcome(options: argparse.Namespace, case: Case, folder: Path) -> str:
    command = "run" if options.watchdog else "attach"
    with trial.started(case, folder, command, "--on-stall", "kill", "--grace", 1) as job:
        result = watched(case, job) if options.watchdog else case.judge(job.diagnose())
    is_shown = options.verbose or result != "right"
    trial.print_row([result], case.name, hangscope("analyze", job.out).stdout if is_shown else "")
    return result


def parse_options() -> argparse.Namespace:
    parser = trial.options_parser(__doc__, jobs=3)
    parser.add_argument("--generated", type=int, metavar="N", help="N seeds, not the catalogue")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--watchdog", action="store_true", help="under `run --on-stall kill`")
    parser.add_argument("--verbose", action="store_true", help="show every report")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    seeds = range(options.first_seed, options.first_seed + (options.generated or 0))
    cases = [generate(seed, lookalikes.SECONDS if options.watchdog else 60) for seed in seeds]
    # The catalogue's other healthy programs never end.
    cases = cases or (WATCHED if options.watchdog else CASES)
    results = trial.try_each(cases, options, partial(outcome, options))
    for kind, is_hung in (("hung", True), ("healthy", False)):
        outcomes = [result for case, result in results if bool(case.code) == is_hung]
        print(f"{len(outcomes)} {kind} programs: {trial.tally(outcomes)}")
    sys.exit(any(result not in ("right", "undecided") for _, result in results))


main()
