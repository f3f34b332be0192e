"""`hangscope explain`: a finding's page."""

from __future__ import annotations

import click


def _codes(_context: click.Context, _parameter: click.Parameter, typed: str) -> list[str]:
    from hangscope.report.explain import pages, topics

    return [code for code in pages() | topics() if code.startswith(typed)]


@click.command()
@click.argument("code", required=False, shell_complete=_codes)
def explain(code: str | None) -> None:
    """Show a finding's causes and fixes, a topic or a status; or list them."""
    from rich.markdown import Markdown

    from hangscope.cli import output
    from hangscope.report import explain as pages
    from hangscope.report.styled import console

    if code is None:
        known = pages.pages() | pages.topics()
        output.print_list({name: pages.summary(page) for name, page in known.items()})
    elif (screen := console()).is_terminal:
        screen.print(Markdown(pages.page(code), code_theme="ansi_dark"))
    else:
        click.echo(pages.page(code), nl=False)
