"""`unstall compare`."""

from __future__ import annotations

import sys
from typing import Any

import click

from unstall.cli import flags, outputs, screen, values
from unstall.cli.outputs import check_output


@click.command(short_help="Rank runs, loaders or your own metrics.")
@click.argument("runs", metavar="RUN...", nargs=-1, required=True)
@flags.choice
@click.option("--by", metavar="KEY", help="A ranking for each value of this tag or setting.")
@flags.noise
@flags.formats
@flags.html
def compare(
    runs: tuple[str, ...], tags: tuple[str, ...], format: str | None, html: str | None, force: bool, **options: Any
) -> None:
    """Rank runs, the configurations of a benchmark, or your own metrics from a JSON or CSV file.

    \b
    unstall compare before after
    unstall compare sweep --metric peak_memory_bytes --html ranking.html
    """
    from unstall.api import comparisons

    page = check_output("--html", html, force=force)
    result = comparisons.compare(*runs, tags=values.pairs("--tag", tags), **options)
    screen.show(result, sys.stdout, format)
    outputs.write_html(page, result)
