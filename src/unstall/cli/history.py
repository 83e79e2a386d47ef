"""`unstall history`."""

from __future__ import annotations

import sys
from typing import Any

import click

from unstall.cli import flags, outputs, screen, values
from unstall.cli.outputs import check_output
from unstall.common import units


@click.group()
def history() -> None:
    """Keep results over time, and see where they changed.

    \b
    unstall history add history tonight
    unstall history plot history --html trends.html
    """


@history.command()
@click.argument("folder", metavar="HISTORY")
@click.argument("runs", metavar="RUN...", nargs=-1, required=True)
@click.option("--commit", metavar="ID", help="Store them under this commit. [default: the run's]")
def add(folder: str, runs: tuple[str, ...], commit: str | None) -> None:
    """Store the figures of runs, benchmarks or files of metrics in the folder HISTORY."""
    from unstall.api.comparisons import History

    added = History(folder).add(*runs, commit=commit)
    screen.write(
        f"Added {units.count(added, 'result')} to {folder}." if added else f"{folder} has that already.", sys.stderr
    )


@history.command("list")
@click.argument("folder", metavar="HISTORY")
@flags.choice
@flags.formats
@flags.html
def list_(**options: Any) -> None:
    """List every stored value, and the steps in their level."""
    _show(plot=False, **options)


@history.command()
@click.argument("folder", metavar="HISTORY")
@flags.choice
@flags.formats
@flags.html
def plot(**options: Any) -> None:
    """Draw the latest values, and mark where each step began."""
    _show(plot=True, **options)


def _show(
    folder: str, tags: tuple[str, ...], format: str | None, html: str | None, *, force: bool, plot: bool, **options: Any
) -> None:
    from unstall.api.comparisons import History
    from unstall.comparison.pages import of_trends

    page = check_output("--html", html, force=force)
    trends = History(folder).trends(tags=values.pairs("--tag", tags), **options)
    screen.show(trends if format == "json" else of_trends(trends, plot=plot), sys.stdout, format)
    outputs.write_html(page, trends)
