"""`unstall report`."""

from __future__ import annotations

import sys
from pathlib import Path

import click

from unstall.cli import screen


@click.command()
@click.argument("folder", metavar="DIR", type=click.Path(path_type=Path))
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
def report(folder: Path, as_json: bool) -> None:
    """Report on a run: finished, killed or still growing."""
    from unstall.api import load
    from unstall.report import json

    if as_json:
        click.echo(json.render(load(folder)).encode())
    else:
        screen.show(load(folder), sys.stdout)
