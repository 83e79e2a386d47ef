"""The `unstall` command. Each subcommand parses, calls and prints, and imports what it needs only when run."""

from __future__ import annotations

import sys
from typing import Any

import click

from unstall.cli import screen
from unstall.cli.bench import bench, tune
from unstall.cli.compare import check, compare, history
from unstall.cli.demo import demo
from unstall.cli.emulate import emulate
from unstall.cli.report import report
from unstall.cli.run import run
from unstall.cli.screen import print_error
from unstall.cli.top import top
from unstall.common.errors import UnstallError
from unstall.common.version import VERSION


class _Commands(click.Group):
    """A group that lists its commands in the order of use, and masks the arguments that click's errors repeat."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        """Return the commands in the order in which they were added, where click would sort them."""
        return list(self.commands)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except click.UsageError as error:
            if (masked := screen.without_secrets(error.format_message())) == error.format_message():
                raise
            raise click.UsageError(masked, error.ctx) from None


@click.group(
    cls=_Commands,
    commands=[demo, run, report, top, bench, tune, compare, check, history, emulate],
    epilog="Start with: unstall run train.py",
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(VERSION, prog_name="unstall")
def _unstall() -> None:
    """Find out whether training waits for data, and which line of the input pipeline is to blame."""


def main() -> None:
    """Run the command line; expected failures become one message and an exit code."""
    try:
        _unstall(prog_name="unstall")
    except UnstallError as error:
        sys.exit(print_error(error))
