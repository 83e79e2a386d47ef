"""`unstall bench`."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import Any

import click

from unstall.cli import flags, screen, values
from unstall.cli.screen import announce_folder


@click.command()
@click.argument("factories", metavar="FILE.py:FACTORY...", nargs=-1, required=True)
@click.option("--sweep", metavar="K=A,B", multiple=True, help="Try each value of a keyword argument.")
@click.option("--repeat", type=int, metavar="N", help="Processes for each configuration. [default: 3, or until sure]")
@click.option("--epochs", type=int, default=1, metavar="N", help="Passes in each repeat. [default: 1]")
@click.option("--max-time", type=values.TIME, help="End each epoch after so long.")
@click.option("--max-batches", type=int, metavar="N", help="End each epoch after so many batches.")
@click.option("--warmup-time", type=values.TIME, help="Leave this much out of the steady figures.")
@click.option("--warmup-batches", type=int, metavar="N", help="The same, in batches.")
@click.option("--count-fn", metavar="FILE.py:NAME", help="Returns the number of samples in a batch.")
@click.option("--sync-fn", metavar="FILE.py:NAME", help="Returns once a batch is ready. [default: for CUDA and JAX]")
@click.option("--data", metavar="[FACTORY=]PATH", multiple=True, help="The dataset's file or folder.")
@click.option("--cold", is_flag=True, help="Evict --data from the page cache before each repeat.")
@click.option("--scenario", metavar="NAME", help="Results are ranked and gated within their scenario.")
@click.option("--tag", "tags", metavar="K=V", multiple=True, help="A label to choose results by.")
@click.option("--csv", metavar="PREFIX", help="Append to PREFIX_detailed_breakdown.csv.")
@flags.io
@flags.factory
@flags.formats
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

    paths = values.pairs("--data", (f"*={one}" if "=" not in one or os.path.exists(one) else one for one in data))
    try:
        result = benchmarks.bench(
            *factories,
            arguments=values.arguments(settings),
            sweep=values.sweep(sweep),
            data={"" if name == "*" else name: path for name, path in paths.items()},
            tags=values.pairs("--tag", tags),
            folder=output,
            **options,
        )
    except benchmarks.Interrupted as interrupt:
        result = interrupt.result
    screen.announce_rows(options["csv"])
    announce_folder(Path(result.path), "compare" if sum(bool(one.repeats) for one in result.loaders) > 1 else "report")
    screen.show(result, sys.stdout, format)
    for failed in (one for one in result.loaders if one.error and (format or not sys.stdout.isatty())):
        screen.write(f"unstall: error: {failed.name}: {failed.error}", sys.stderr)
    sys.exit(130 if result.exit_status is None else result.exit_status)
