"""The commands. Each imports what it needs when it runs, so that `--help` is quick."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Literal

import click

from hangscope import __version__

_json = click.option("--json", "as_json", is_flag=True, help="Print the diagnosis as JSON.")
_stacks = click.option("--stacks", is_flag=True, help="Also show the stacks, grouped by rank.")
_FOLDER = click.Path(file_okay=False, path_type=Path)


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, message="hangscope %(version)s")
def hangscope() -> None:
    """Name the rank and line that hang a distributed Python job.

    Exit codes: 0 healthy or slow, 1 hang or failed, 2 error, 3 inconclusive.
    """


@hangscope.command()
@click.argument("pids", metavar="PID...", nargs=-1, required=True, type=int)
@click.option("--out", type=_FOLDER, default=".", metavar="DIR", help="Save the bundle under DIR.")
@click.option(
    "--duration",
    type=click.FloatRange(0, 3600),
    metavar="SECONDS",
    help="Watch for this long. By default 1.5 s, and up to 15 s while in doubt.",
)
@click.option("--locals", "keep_locals", is_flag=True, help="Keep every frame's local variables.")
@click.option("--no-native", is_flag=True, help="Never pause a process; read no native stacks.")
@_stacks
@_json
def attach(
    pids: tuple[int, ...],
    out: Path,
    duration: float | None,
    keep_locals: bool,
    no_native: bool,
    stacks: bool,
    as_json: bool,
) -> None:
    """Diagnose a running job, given any of its PIDs.

    PID may be the launcher, a shell above it, one rank or a worker. The job needs no preparation.
    """
    from hangscope.analyzers import diagnose
    from hangscope.attach import capture_job
    from hangscope.cli import output

    with output.progress() as progress:
        capture = capture_job(
            pids,
            duration=duration,
            keep_locals=keep_locals,
            native=not no_native,
            progress=progress,
        )
    saved = output.save(capture, out)
    diagnosis = diagnose(capture)
    output.show(diagnosis, saved, as_json=as_json, stacks=stacks)
    sys.exit(output.EXIT_CODES[diagnosis.status])


@hangscope.command(context_settings={"allow_interspersed_args": False})
@click.argument("command", metavar="-- COMMAND...", nargs=-1, required=True)
@click.option(
    "--timeout",
    type=click.FloatRange(0, 1e9, min_open=True),
    default=120.0,
    metavar="SECONDS",
    help="How long the job may go without progress; 120 by default.",
)
@click.option(
    "--on-stall",
    type=click.Choice(["report", "kill"]),
    default="report",
    help="Let the job go on (the default), or end it if it hangs, and exit with 124.",
)
@click.option(
    "--out",
    type=_FOLDER,
    default="hangscope-incidents",
    metavar="DIR",
    help="Save incidents under DIR; hangscope-incidents by default.",
)
@click.option(
    "--keep",
    type=click.IntRange(1),
    default=20,
    metavar="N",
    help="Keep N incidents; 20 by default.",
)
@click.option(
    "--notify",
    metavar="CMD",
    help="Run this shell command for each incident, with the JSON as input.",
)
@click.option(
    "--grace",
    type=click.FloatRange(0, 1e9),
    default=10.0,
    metavar="SECONDS",
    help="Time between asking the job to end and killing it; 10 by default.",
)
def run(
    command: tuple[str, ...],
    timeout: float,
    on_stall: Literal["report", "kill"],
    out: Path,
    keep: int,
    notify: str | None,
    grace: float,
) -> None:
    """Start a job under the watchdog, which diagnoses it when it stalls.

    The job's input, output, signals and exit code pass through. Reports go to standard error.
    Send SIGURG to capture at once.
    """
    from hangscope.attach import require_linux

    require_linux()
    from hangscope.watchdog import supervisor
    from hangscope.watchdog.settings import Settings

    notifier = ["/bin/sh", "-c", notify] if notify else []
    settings = Settings(timeout, on_stall, str(out), notifier, keep, grace)
    supervisor.exit_as(supervisor.run(command, settings))


@hangscope.command()
@click.argument("path", type=click.Path(path_type=Path, readable=False))
@_stacks
@_json
def analyze(path: Path, stacks: bool, as_json: bool) -> None:
    """Diagnose a saved bundle, on any machine.

    PATH is the bundle's folder, or a .tar.gz or .zip of it. Of several, the latest is taken.
    """
    from hangscope import bundle
    from hangscope.analyzers import diagnose
    from hangscope.cli import output

    diagnosis = diagnose(bundle.load(path))
    output.show(diagnosis, path, as_json=as_json, stacks=stacks)
    sys.exit(output.EXIT_CODES[diagnosis.status])


@hangscope.command()
@click.argument("scenario", required=False)
@click.option("--list", "list_only", is_flag=True, help="List the scenarios.")
@click.option("--out", type=_FOLDER, metavar="DIR", help="Save the bundle under DIR.")
@_json
def demo(scenario: str | None, list_only: bool, out: Path | None, as_json: bool) -> None:
    """Start a real hung job, diagnose it, and clean up."""
    from hangscope import demo as demos
    from hangscope.analyzers import diagnose
    from hangscope.attach import capture_job, require_linux
    from hangscope.cli import output

    if list_only:
        output.print_list(demos.scenarios())
        return
    require_linux()
    with output.progress() as progress:
        progress("starting the job")
        with demos.running(scenario or demos.default_scenario()) as pid:
            capture = capture_job([pid], progress=progress)
    saved = output.save(capture, out) if out else None
    diagnosis = diagnose(capture)
    output.show(diagnosis, saved, as_json=as_json)
    sys.exit(output.EXIT_CODES["inconclusive"] if diagnosis.status == "inconclusive" else 0)


@hangscope.command()
def doctor() -> None:
    """Say what would block a capture here, and the remedy."""
    from hangscope.attach import require_linux
    from hangscope.cli import EXIT_ERROR, output

    require_linux()
    from hangscope.collectors.live.checks import run_checks

    checks = list(run_checks())
    output.print_checks(checks)
    sys.exit(EXIT_ERROR if any(check.result == "blocked" for check in checks) else 0)


@hangscope.command()
@click.argument("code", required=False)
def explain(code: str | None) -> None:
    """Show a finding's causes and fixes, or list the codes."""
    from rich.markdown import Markdown

    from hangscope.cli import output
    from hangscope.report import explain as pages
    from hangscope.report.terminal import console

    if code is None:
        output.print_list({name: pages.summary(page) for name, page in pages.pages().items()})
    elif (screen := console()).is_terminal:
        screen.print(Markdown(pages.page(code), code_theme="ansi_dark"))
    else:
        click.echo(pages.page(code), nl=False)
