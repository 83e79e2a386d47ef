"""The commands that run loaders by themselves: `unstall bench` and `unstall tune`."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import click

from unstall.cli import flags, screen

_INTERRUPTED_STATUS = 130  # as a shell reports Ctrl-C


@click.command()
@click.argument("factories", metavar="FILE.py:FACTORY...", nargs=-1, required=True)
@click.option("--sweep", metavar="K=A,B", multiple=True, help="Try each value of a keyword argument.")
@click.option("--repeat", type=int, metavar="N", help="Processes for each configuration. [default: 3, or until sure]")
@click.option("--epochs", type=int, default=1, metavar="N", help="Passes in each repeat. [default: 1]")
@click.option("--max-time", type=flags.TIME, help="End each epoch after so long.")
@click.option("--max-batches", type=int, metavar="N", help="End each epoch after so many batches.")
@click.option("--warmup-time", type=flags.TIME, help="Leave this much out of the steady figures.")
@click.option("--warmup-batches", type=int, metavar="N", help="Leave so many batches out of the steady figures.")
@click.option("--count-fn", metavar="FILE.py:NAME", help="Returns the number of samples in a batch.")
@click.option("--sync-fn", metavar="FILE.py:NAME", help="Returns once a batch is ready. [default: for CUDA and JAX]")
@click.option("--data", metavar="[FACTORY=]PATH", multiple=True, help="The dataset's file or folder.")
@click.option("--cold", is_flag=True, help="Evict --data from the page cache before each repeat.")
@click.option("--scenario", metavar="NAME", help="Results are ranked and gated within their scenario.")
@click.option("--tag", "tags", metavar="K=V", multiple=True, help="A label to choose results by.")
@click.option("--csv", metavar="PREFIX", help="Append to PREFIX_detailed_breakdown.csv.")
@flags.io
@flags.factory_options
@flags.format_options
def bench(
    factories: tuple[str, ...],
    settings: tuple[str, ...],
    sweep: tuple[str, ...],
    data: tuple[str, ...],
    tags: tuple[str, ...],
    output: Path | None,
    format: str | None,
    **options: Any,
) -> None:
    """Benchmark loaders, with no model. A factory is a function that returns any iterable.

    \b
    unstall bench loaders.py:make --sweep num_workers=0,2,4 --max-time 10
    unstall bench old/loaders.py:make new/loaders.py:make
    """
    from unstall.api import benchmarks

    try:
        result = benchmarks.bench(
            *factories,
            arguments=flags.parse_arguments(settings),
            sweep=flags.parse_sweep(sweep),
            data=_parse_data_paths(data),
            tags=flags.parse_pairs("--tag", tags),
            folder=output,
            **options,
        )
    except benchmarks.Interrupted as interrupt:
        result = interrupt.result
    screen.announce_rows(options["csv"])
    measured = [configuration for configuration in result.loaders if configuration.repeats]
    screen.announce_folder(Path(result.path), "compare" if len(measured) > 1 else "report")
    screen.show(result, sys.stdout, format)
    if format or not sys.stdout.isatty():  # otherwise the report on the screen has shown the errors
        for failed in (configuration for configuration in result.loaders if configuration.error):
            screen.write(f"unstall: error: {failed.name}: {failed.error}", sys.stderr)
    sys.exit(_INTERRUPTED_STATUS if result.exit_status is None else result.exit_status)


@click.command(short_help="Find the cheapest settings that keep a training step fed.")
@click.argument("factory", metavar="FILE.py:FACTORY")
@click.option("--step-time", type=flags.TIME, help="How long a training step takes, as in 50ms.")
@click.option("--run", metavar="DIR", help="Take the step from this recorded run.")
@click.option("--max-memory", type=flags.SIZE, help="The most that the dataset and loader may take, as in 4GB.")
@click.option("--trial-time", type=flags.TIME, default=2.0, help="How long to measure each setting. [default: 2s]")
@flags.factory_options
@flags.format_options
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

    max_bytes = None if max_memory is None else int(max_memory)
    result = benchmarks.tune(
        factory, arguments=flags.parse_arguments(settings), max_memory=max_bytes, folder=output, **options
    )
    screen.announce_folder(Path(result.path), "report")
    screen.show(result, sys.stdout, format)


def _parse_data_paths(words: Iterable[str]) -> dict[str, str]:
    """Parse each `--data [FACTORY=]PATH`. The path for all factories gets the empty name."""
    named = (f"*={word}" if "=" not in word or os.path.exists(word) else word for word in words)
    return {"" if name == "*" else name: path for name, path in flags.parse_pairs("--data", named).items()}
