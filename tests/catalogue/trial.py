"""Scoring cases under both `run` and `attach`, for the benchmarks."""

import argparse
import contextlib
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness import Job, Verdict, hangscope, wait_until, watchdog

COMMANDS = ("run", "attach")
_TIMEOUT, _PATIENCE = 10, 75


def options_parser(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("words", nargs="*", help="run only the cases whose names have one of these")
    parser.add_argument("--keep", type=Path, help="leave the programs, logs and bundles here")
    parser.add_argument("--jobs", type=int, default=2, help="how many run at once")
    return parser


def score(cases, options):
    """For each case, the outcome of each command."""
    cases = [case for case in cases if any(word in case.name for word in options.words or [""])]
    print(f"{'run':16}attach")
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(options.jobs) as pool:
        folder = (options.keep or Path(scratch)).resolve()
        return list(pool.map(lambda case: _try(case, folder), cases))


def _try(case, folder):
    job = Job(folder / "".join(c if c.isalnum() else "-" for c in case.name))
    try:
        results, reports = _outcomes(case, job)
    except AssertionError as error:
        results, reports = dict.fromkeys(COMMANDS, "did not run"), f"{str(error)[-2000:]}\n"
    finally:
        job.end()
    print(f"{results['run']:16}{results['attach']:16}{case.name}\n{reports}", end="", flush=True)
    return results


def _outcomes(case, job):
    """One start serves both commands: `attach` comes after the watchdog, and uses no agent."""
    case.start(job, watchdog("--timeout", _TIMEOUT))
    with contextlib.suppress(AssertionError):
        patience = _PATIENCE if case.code else 2 * _TIMEOUT
        heading = f"{case.status}["
        wait_until(lambda: heading in job.output.rpartition("is ready")[2], "a report", patience)
    bundles = {"run": job.out, "attach": job.folder / "attached"}
    # Linux shares the processors out by session, and ours has the other cases to start.
    hangscope("attach", job.pid, "--out", bundles["attach"], start_new_session=True)
    results, reports = {"run": "missed" if case.code else "right", "attach": "missed"}, ""
    for command, bundle in bundles.items():
        if any(bundle.glob("**/manifest.json")):
            results[command] = case.judge(Verdict(hangscope("analyze", bundle, "--json")))
            reports += hangscope("analyze", bundle).stdout if results[command] != "right" else ""
    if "hang[" in job.output.rpartition("is ready")[0]:
        results["run"], reports = "false alarm", job.output
    return results, reports
