"""`unstall demo`."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from unstall.cli import screen

if TYPE_CHECKING:
    from unstall.model.report import Report


@click.command()
@click.option("-o", "--output", metavar="DIR", type=click.Path(path_type=Path), help="[default: under ./unstall-runs]")
@click.option("--force", is_flag=True, help="Replace the demo that DIR holds.")
def demo(output: Path | None, force: bool) -> None:
    """Profile a slow training script, fix it, and show the gain."""
    from unstall.api import load
    from unstall.demo import scenario

    with scenario.prepared(output, force=force, progress=lambda line: screen.write(line, sys.stderr)) as prepared:
        slow = load(prepared.run(fixed=False))
        screen.write("", sys.stdout)
        screen.show(slow, sys.stdout)
        screen.write(f"\n{scenario.FIX}\n", sys.stdout)
        fixed = load(prepared.run(fixed=True))
        screen.write("", sys.stdout)
        screen.show(fixed, sys.stdout)
        screen.write(f"\n{_gain(slow, fixed)}", sys.stdout)
        screen.write(f"The script and both runs are in {prepared.folder}. Next: unstall run your_script.py", sys.stderr)


def _gain(slow: Report, fixed: Report) -> str:
    from unstall.report import units

    before, after = (report.loaders[0].steady if report.loaders else None for report in (slow, fixed))
    if not (before and after and before.samples_per_second and after.samples_per_second):
        return f"Gain: {units.NOT_MEASURED}."
    return (
        f"Gain: {units.ratio(after.samples_per_second / before.samples_per_second)} as fast, from "
        f"{units.number(before.samples_per_second)} to {units.number(after.samples_per_second)} samples/s. "
        f"Waiting went from {units.percent(before.wait_fraction)} to {units.percent(after.wait_fraction)} of the time."
    )
