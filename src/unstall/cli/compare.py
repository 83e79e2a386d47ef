"""The commands that compare results: `unstall compare`, `unstall check` and `unstall history`."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Any

import click

from unstall.cli import flags, outputs, screen
from unstall.common import units
from unstall.common.errors import UnstallError, UsageError

_REGRESSED_STATUS = 3


@click.command(short_help="Rank runs, loaders or your own metrics.")
@click.argument("runs", metavar="RUN...", nargs=-1, required=True)
@flags.selection_options
@click.option("--by", metavar="KEY", help="A ranking for each value of this tag or setting.")
@flags.noise
@flags.format_options
@flags.html_options
def compare(
    runs: tuple[str, ...], tags: tuple[str, ...], format: str | None, html: str | None, force: bool, **options: Any
) -> None:
    """Rank runs, the configurations of a benchmark, or your own metrics from a JSON or CSV file.

    \b
    unstall compare before after
    unstall compare sweep --metric peak_memory_bytes --html ranking.html
    """
    from unstall.api import comparisons

    html_path = outputs.check_output("--html", html, force=force)
    result = comparisons.compare(*runs, tags=flags.parse_pairs("--tag", tags), **options)
    screen.show(result, sys.stdout, format)
    outputs.write_html(html_path, result)


@click.command(short_help="Exit with 3 if a run has regressed from a baseline.")
@click.argument("run", metavar="RUN")
@click.option("--against", metavar="BASELINE", multiple=True, required=True, help="A run, a history, or a name in RUN.")
@flags.selection_options
@click.option(
    "--threshold", metavar="[METRIC=]FRACTION", multiple=True, help="The least change that counts. [default: 5%]"
)
@flags.noise
@click.option("--any-machine", is_flag=True, help="Gate even against a baseline from other hardware.")
@flags.format_options
@flags.html_options
def check(
    run: str,
    against: tuple[str, ...],
    tags: tuple[str, ...],
    threshold: tuple[str, ...],
    format: str | None,
    html: str | None,
    force: bool,
    **options: Any,
) -> None:
    """Exit with 3 if throughput, first-batch time or memory has regressed.

    \b
    unstall bench old.py:make new.py:make -o both && unstall check both --against old.py:make
    unstall check tonight --against history
    """
    from unstall.api import comparisons

    html_path = outputs.check_output("--html", html, force=force)
    result = comparisons.check(
        run,
        against[0] if len(against) == 1 else against,
        tags=flags.parse_pairs("--tag", tags),
        threshold=_parse_thresholds(threshold),
        **options,
    )
    screen.show(result, sys.stdout, format)
    outputs.write_html(html_path, result)
    if result.outcome == "regressed":
        sys.exit(_REGRESSED_STATUS)
    if result.error:
        raise UnstallError(f"The run did not succeed. {result.error}")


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
    message = f"Added {units.count(added, 'result')} to {folder}." if added else f"{folder} has that already."
    screen.write(message, sys.stderr)


@history.command("list")
@click.argument("folder", metavar="HISTORY")
@flags.selection_options
@flags.format_options
@flags.html_options
def list_(**options: Any) -> None:
    """List every stored value, and the steps in their level."""
    _show_history(plot=False, **options)


@history.command()
@click.argument("folder", metavar="HISTORY")
@flags.selection_options
@flags.format_options
@flags.html_options
def plot(**options: Any) -> None:
    """Draw the latest values, and mark where each step began."""
    _show_history(plot=True, **options)


def _show_history(
    folder: str, tags: tuple[str, ...], format: str | None, html: str | None, *, force: bool, plot: bool, **options: Any
) -> None:
    from unstall.api.comparisons import History
    from unstall.comparison.pages import trends_document

    html_path = outputs.check_output("--html", html, force=force)
    trends = History(folder).trends(tags=flags.parse_pairs("--tag", tags), **options)
    screen.show(trends if format == "json" else trends_document(trends, plot=plot), sys.stdout, format)
    outputs.write_html(html_path, trends)


def _parse_thresholds(words: Iterable[str]) -> dict[str, float]:
    """Parse each `--threshold [METRIC=]FRACTION`. One without a metric gets the empty name."""
    thresholds = {}
    for word in words:
        metric, _, amount = word.rpartition("=")
        if metric in thresholds:
            raise UsageError(
                "--threshold is given twice for one metric. Name the other, as in first_batch_seconds=50%."
            )
        thresholds[metric] = flags.FRACTION.parse("--threshold", amount)
    return thresholds
