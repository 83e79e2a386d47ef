"""Show on stderr how far a benchmark has come."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator

from rich import progress as bars
from rich.console import Console

from unstall.benchmarking.sitting import Progress
from unstall.report.renderers.terminal import _text


@contextlib.contextmanager
def shown(wanted: bool) -> Iterator[Callable[[Progress], None]]:
    """A bar on a terminal, and a line for each trial in a log."""
    console = Console(stderr=True)
    if not wanted or not console.is_interactive:
        yield _log if wanted else lambda _: None
        return
    label = bars.TextColumn("{task.description}", markup=False)
    columns = (bars.BarColumn(20), bars.MofNCompleteColumn(), bars.TimeElapsedColumn(), label)
    # It is drawn only when told to: a thread of its own would compete with the loader.
    with bars.Progress(*columns, console=console, auto_refresh=False, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task("", total=None)

        def show(now: Progress) -> None:
            said = _text(f"{now.name}: {now.batches:,} batches" if now.batches else now.name).plain
            bar.tasks[0].total = now.total  # `update` takes None for "as it was"
            bar.update(task, description=said, completed=now.done, refresh=True)

        yield show


def _log(now: Progress) -> None:
    if now.batches is None:
        of = "" if now.total is None else f"/{now.total}"
        print(_text(f"[{now.done + 1}{of}] {now.name}").plain, file=sys.stderr, flush=True)
