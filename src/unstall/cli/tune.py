"""`unstall tune`."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

import click

from unstall.cli import flags, screen, values
from unstall.cli.screen import announce_folder


@click.command(short_help="Find the cheapest settings that keep a training step fed.")
@click.argument("factory", metavar="FILE.py:FACTORY")
@click.option("--step-time", type=values.TIME, help="How long a training step takes, as in 50ms.")
@click.option("--run", metavar="DIR", help="Take the step from this recorded run.")
@click.option("--max-memory", type=values.SIZE, help="The most that the dataset and loader may take, as in 4GB.")
@click.option("--trial-time", type=values.TIME, default=2.0, help="How long to measure each setting. [default: 2s]")
@flags.factory
@flags.formats
def tune(
    factory: str,
    settings: tuple[str, ...],
    max_memory: float | None,
    output: Path | None,
    format: str | None,
    **options: Any,
) -> None:
    """Find the fewest workers and the least memory that keep a training step fed.

    \b
    unstall tune loaders.py:make --step-time 50ms --max-memory 4GB
    """
    from unstall.api import benchmarks

    cap = None if max_memory is None else int(max_memory)
    result = benchmarks.tune(factory, arguments=values.arguments(settings), max_memory=cap, folder=output, **options)
    announce_folder(Path(result.path), "report")
    screen.show(result, sys.stdout, format)
