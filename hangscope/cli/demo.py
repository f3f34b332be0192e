"""`hangscope demo`: diagnose a job that hangs on purpose."""

from __future__ import annotations

import contextlib
import sys
from pathlib import Path

import click

from hangscope.cli import options
from hangscope.errors import require_linux


def _scenarios(_context: click.Context, _parameter: click.Parameter, typed: str) -> list[str]:
    from hangscope.demo import scenarios

    return [name for name in scenarios() if name.startswith(typed)]


@click.command()
@click.argument("scenario", required=False, shell_complete=_scenarios)
@click.option("--list", "list_only", is_flag=True, help="List the scenarios.")
@click.option("--out", type=options.FOLDER, metavar="DIR", help="Save the bundle under DIR.")
@options.tui
@options.as_json
def demo(scenario: str | None, list_only: bool, out: Path | None, tui: bool, as_json: bool) -> None:
    """Start a real hung job, diagnose it, and clean up."""
    from hangscope import demo as demos
    from hangscope.capturing.local import capture_job
    from hangscope.cli import browsing, output
    from hangscope.verdict import diagnose

    if list_only:
        output.print_list(demos.scenarios())
        return
    options.check_tui(tui, as_json)
    require_linux()
    with contextlib.ExitStack() as job:
        with output.progress() as progress:
            progress("starting the job")
            pid = job.enter_context(demos.running(scenario or demos.default_scenario()))
            capture = capture_job([pid], progress=progress)
        saved = output.save(capture, out) if out else None
        if tui and browsing.has_terminal():
            diagnosis, saved = browsing.browse_job(
                capture, saved, lambda progress: capture_job([pid], progress=progress), out
            )
        else:
            diagnosis = diagnose(capture)
    output.show(diagnosis, saved, as_json=as_json)
    sys.exit(output.EXIT_CODES["inconclusive"] if diagnosis.status == "inconclusive" else 0)
