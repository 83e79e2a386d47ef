"""`unstall check`."""

from __future__ import annotations

import sys
from typing import Any

import click

from unstall.cli import flags, outputs, screen, values
from unstall.cli.outputs import check_output
from unstall.common.errors import UnstallError, UsageError

_REGRESSED = 3


@click.command(short_help="Exit with 3 if a run has regressed from a baseline.")
@click.argument("run", metavar="RUN")
@click.option("--against", metavar="BASELINE", multiple=True, required=True, help="A run, a history, or a name in RUN.")
@flags.choice
@click.option(
    "--threshold", metavar="[METRIC=]FRACTION", multiple=True, help="The least change that counts. [default: 5%]"
)
@flags.noise
@click.option("--any-machine", is_flag=True, help="Gate even against a baseline from other hardware.")
@flags.formats
@flags.html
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

    page = check_output("--html", html, force=force)
    split = [word.rpartition("=") for word in threshold]
    if len({metric for metric, _, _ in split}) < len(split):
        raise UsageError("--threshold is given twice for one metric. Name the other, as in first_batch_seconds=50%.")
    result = comparisons.check(
        run,
        against[0] if len(against) == 1 else against,
        tags=values.pairs("--tag", tags),
        threshold={metric: values.FRACTION.part_of("--threshold", amount) for metric, _, amount in split},
        **options,
    )
    screen.show(result, sys.stdout, format)
    outputs.write_html(page, result)
    if result.outcome == "regressed":
        sys.exit(_REGRESSED)
    if result.error:
        raise UnstallError(f"The run did not succeed. {result.error}")
