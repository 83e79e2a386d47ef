"""The options that several commands have, so that each is spelled and explained in one way."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from unstall.cli import values

F = TypeVar("F", bound=Callable[..., Any])

PATH = click.Path(path_type=Path)


def together(*decorators: Callable[[F], F]) -> Callable[[F], F]:
    """Several options as one decorator."""

    def decorate(function: F) -> F:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return decorate


io = click.option("--io", is_flag=True, help="Record every file call, those of native code too.")
noise = click.option("--noise", type=values.FRACTION, help="How far apart runs of the same code may be.")
json = click.option("--json", "format", flag_value="json", help="Print JSON.")


def folder(function: F) -> F:
    """They arrive as `output` and `force`."""
    path = click.Path(path_type=Path, readable=False)  # a scheduled job starts even with a folder that it cannot read
    return together(
        click.option("-o", "--output", metavar="DIR", type=path, help="Record there. [default: under ./unstall-runs]"),
        click.option("--force", is_flag=True, help="Replace what unstall has recorded in DIR."),
    )(function)


def factory(function: F) -> F:
    """What `bench` and `tune` share."""
    return together(
        click.option("--dataset", metavar="FILE.py:FACTORY", help="Build this first, and pass it to the factory."),
        click.option("--set", "settings", metavar="K=V", multiple=True, help="A keyword argument for the factories."),
        click.option(
            "--timeout", type=values.TIME, help="Give up on a loader that yields nothing for so long. [default: 30s]"
        ),
        folder,
    )(function)


def choice(function: F) -> F:
    """What `compare`, `check` and `history` share."""
    return together(
        click.option(
            "--metric",
            metavar="NAME[:higher|lower[:UNIT]]",
            multiple=True,
            help="The figure to go by. [default: steady_samples_per_second]",
        ),
        click.option("--scenario", metavar="NAME", help="Only results of this scenario."),
        click.option("--tag", "tags", metavar="K=V", multiple=True, help="Only results with this tag or setting."),
    )(function)


def html(function: F) -> F:
    """They arrive as `html` and `force`."""
    return together(
        click.option("--html", metavar="FILE", help="Also write a page that opens in any browser, offline."),
        click.option("--force", is_flag=True, help="Replace a FILE that unstall did not write."),
    )(function)


def formats(function: F) -> F:
    """They arrive as `format`."""
    return together(
        json,
        click.option("--markdown", "format", flag_value="markdown", help="Print Markdown, as for a pull request."),
    )(function)
