"""The `hangscope` command."""

from __future__ import annotations

import os
import signal
import sys
from types import FrameType
from typing import NoReturn

import click

from hangscope.cli.commands import hangscope
from hangscope.errors import HangscopeError, own_fault

EXIT_ERROR = 2


def _leave(number: int, _: FrameType | None) -> NoReturn:
    """Exit by unwinding, so that helpers and demo jobs are ended. Ignore a second signal."""
    for other in (signal.SIGINT, signal.SIGTERM):
        signal.signal(other, signal.SIG_IGN)
    sys.exit(128 + number)


def main() -> None:
    for name in ("SIGINT", "SIGTERM", "SIGHUP"):
        number = getattr(signal, name, None)
        # One that is ignored, as under nohup, stays so: a job started by `run` inherits that.
        if number and signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, _leave)
    try:
        hangscope(prog_name="hangscope")
    except HangscopeError as error:
        _fail(str(error), error.remedy, error.listed)
    except OSError as error:
        _fail(f"{error.strerror}: {error.filename}" if error.filename else str(error), None)
    except Exception as error:
        if os.environ.get("HANGSCOPE_DEBUG"):
            raise
        fault = own_fault(error)  # exit code 1 would read as "the job hangs"
        _fail(str(fault), fault.remedy)


def _fail(cause: str, remedy: str | None, listed: tuple[str, ...] = ()) -> NoReturn:
    from hangscope.report.styled import plain

    colour = False if os.environ.get("NO_COLOR") else None
    for label, shade, text in (("error", "red", cause), ("help", "cyan", remedy)):
        if text:
            click.echo(
                f"{click.style(label, shade, bold=True)}: {plain(text)}", err=True, color=colour
            )
        for row in listed if label == "error" else ():
            click.echo(plain(row), err=True)
    sys.exit(EXIT_ERROR)
