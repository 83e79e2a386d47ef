"""The command `unstall top`, which follows a run from another terminal or host."""

from __future__ import annotations

import contextlib
import signal
import sys
from pathlib import Path
from typing import Any

import click

from unstall.cli import flags, live


@click.command()
@click.argument("folder", metavar="DIR", type=flags.PATH)
@live.live_options
def top(folder: Path, **options: Any) -> None:
    """Follow a run as it grows, with alerts, until it ends.

    \b
    unstall top unstall-runs/20260101-120000
    unstall top RUN --every 60 --alert no-batch=2min --alert-file alerts.jsonl
    unstall top RUN --prometheus 9464
    """
    from unstall.runfile.tail import RunTail

    RunTail(folder)  # refuse a wrong folder before any file is made
    monitor = live.Monitor(live.LiveOptions(**options), show_status=True, owns_screen=True)
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that the screen is given back
    with contextlib.suppress(KeyboardInterrupt):
        monitor.follow(folder)
