"""Running cases under `attach` and `run`, for the benchmarks and for the corpus's recorder."""

import argparse
import contextlib
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness import Job, Verdict, hangscope, wait_until, watchdog

COMMANDS = ("attach", "run")
DID_NOT_RUN = "did not run"


def options_parser(description, jobs=2, parents=()):
    parser = argparse.ArgumentParser(description=description, parents=parents)
    parser.add_argument("words", nargs="*", help="run only the cases whose names have one of these")
    parser.add_argument("--keep", type=Path, help="leave the programs, logs and bundles here")
    parser.add_argument("--jobs", type=int, default=jobs, help="how many run at once")
    return parser


def try_each(cases, options, trial):
    """Call `trial(case, folder)` for each chosen case that can run here, several at once.

    Returns each case with its result, which is None if its program did not start.
    """
    words = options.words or [""]
    cases = [c for c in cases if c.can_run and any(w in c.name or w == c.slug for w in words)]

    for case in cases:  # one by one, since a twin shares its environment
        assert case.interpreter

    def attempt(case):
        try:
            return case, trial(case, folder / case.slug)
        except AssertionError as error:
            print(f"{DID_NOT_RUN:16}{case.name}\n{str(error)[-2000:]}", flush=True)
            return case, None

    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(options.jobs) as pool:
        folder = (options.keep or Path(scratch)).resolve()
        return list(pool.map(attempt, cases))


@contextlib.contextmanager
def started(case, folder, command, *options):
    """Start the case as `command` needs it, and end it afterwards. `options` are the watchdog's."""
    job = Job(folder)
    try:
        prefix = watchdog("--timeout", case.timeout, *options) if command == "run" else ()
        yield case.start(job, prefix)
    finally:
        job.end()


def attach(job, out):
    # Linux shares the processors out by session, and ours has the other cases to start.
    hangscope("attach", job.pid, "--out", out, start_new_session=True)


def wait_for_report(case, job):
    """Wait until the watchdog reports the case's status, or has had ample time for it."""
    heading, patience = f"{case.status}[", (7.5 if case.code else 2.5) * case.timeout
    with contextlib.suppress(AssertionError):
        wait_until(lambda: heading in job.output.rpartition("is ready")[2], "a report", patience)


def judge_saved(case, out):
    """Score the latest bundle in a folder, or return None if it has none."""
    if not any(out.glob("*/manifest.json")):
        return None
    return case.judge(Verdict(hangscope("analyze", out, "--json")))


def print_row(cells, name="", details=""):
    print("".join(f"{cell:16}" for cell in cells) + f"{name}\n{details}", end="", flush=True)


def tally(outcomes):
    counts = Counter(outcome or DID_NOT_RUN for outcome in outcomes)
    return ", ".join(f"{count} {outcome}" for outcome, count in counts.most_common())


def benchmark(cases, description):
    """Score the cases that the command line chooses, and exit with 1 unless all are right."""
    options = options_parser(description).parse_args()
    print_row(COMMANDS)
    results = [outcomes or {} for _, outcomes in try_each(cases, options, _under_both)]
    for command in COMMANDS:
        print(f"{command:8}{tally(outcomes.get(command) for outcomes in results)}")
    sys.exit(any(set(outcomes.values()) != {"right"} for outcomes in results))


def _under_both(case, folder):
    """One start serves both commands: `attach` comes after the watchdog, and uses no agent."""
    with started(case, folder, "run") as job:
        wait_for_report(case, job)
        saved = {"attach": folder / "attached", "run": job.out}
        attach(job, saved["attach"])
    outcomes, reports = {"attach": "missed", "run": "missed" if case.code else "right"}, ""
    for command, out in saved.items():
        if outcome := judge_saved(case, out):
            outcomes[command] = outcome
            reports += hangscope("analyze", out).stdout if outcome != "right" else ""
    if "hang[" in job.output.rpartition("is ready")[0]:
        outcomes["run"], reports = "false alarm", job.output
    print_row(outcomes.values(), case.name, reports)
    return outcomes
