"""Run the programs of the corpus under `attach` and `run`, and store their bundles."""

import argparse
import contextlib
import os
import re
import socket
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

from harness import PYTHON, Job, Verdict, hangscope, wait_until, watchdog

from corpus import COMMANDS, PROGRAM, SETS, read_set, write_set

_PROJECT = Path(__file__).resolve().parents[2]


def attach(case, job):
    case.start(job)
    # Linux shares the processors out by session, and ours has the other cases to start.
    job.attach(start_new_session=True)


def run(case, job):
    case.start(job, watchdog("--timeout", case.timeout))
    with contextlib.suppress(AssertionError):
        patience = 6 * case.timeout if case.code else 2.5 * case.timeout
        heading = f"{case.status}["
        wait_until(lambda: heading in job.output.rpartition("is ready")[2], "a report", patience)


@cache
def _places():
    """Neutral names for this machine's folders."""
    asking = "import sys; print(sys.prefix, sys.base_prefix, sep='\\n')"
    own, base = subprocess.check_output([PYTHON, "-c", asking], text=True).splitlines()
    return {
        sys.prefix: "/venv",
        own: "/venv",
        base: "/python",
        str(_PROJECT): "/project",
        str(Path.home()): "/home/user",
    }


def _anonymous(text, folder):
    places = {str(folder): "/job", **_places()}
    for path in sorted(places, key=len, reverse=True):
        text = re.sub(rf"(?<![\w.]){re.escape(path)}\b", places[path], text)
    return re.sub(rf"\b{re.escape(socket.gethostname())}\b", "node", text)


def _bundle_files(job):
    """Those of the latest bundle, by name."""
    manifests = sorted(job.out.glob("*/manifest.json"), key=lambda path: path.stat().st_mtime_ns)
    return {
        _anonymous(str(path.relative_to(manifest.parent)), job.folder): _anonymous(
            path.read_text(), job.folder
        ).encode()
        for manifest in manifests[-1:]
        for path in [manifest, *manifest.parent.glob("host-*/*.json")]
    }


def record(case, scratch):
    """The case's files, or None if it did not start."""
    files, outcomes = {PROGRAM: case.source.encode()}, []
    for command in COMMANDS:
        job = Job(Path(tempfile.mkdtemp(dir=scratch)))
        try:
            {"attach": attach, "run": run}[command](case, job)
        except AssertionError as error:
            print(f"did not run: {case.name}\n{str(error)[-2000:]}", flush=True)
            return None
        finally:
            job.end()
        saved = _bundle_files(job)
        files |= {f"{command}/{name}": content for name, content in saved.items()}
        outcomes += [case.judge(Verdict(hangscope("analyze", job.out, "--json"))) if saved else "-"]
    print(*(f"{outcome:16}" for outcome in outcomes), case.name, sep="", flush=True)
    return files


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("set", choices=SETS)
    parser.add_argument("words", nargs="*", help="record only cases whose names have one of these")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="how many run at once")
    options = parser.parse_args()
    cases = SETS[options.set]
    chosen = [c for c in cases if c.can_run and any(w in c.name for w in options.words or [""])]
    print(*(f"{command:16}" for command in COMMANDS), sep="")
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(options.jobs) as pool:
        recorded = list(pool.map(lambda case: record(case, scratch), chosen))
    stored = read_set(options.set)
    stored |= {case.slug: files for case, files in zip(chosen, recorded, strict=True) if files}
    write_set(options.set, {case.slug: stored[case.slug] for case in cases if case.slug in stored})
    sys.exit(None in recorded)


if __name__ == "__main__":
    main()
