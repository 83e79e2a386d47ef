"""`unstall report`."""

from __future__ import annotations

import os
import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from unstall.cli import flags, outputs, screen
from unstall.common.errors import UsageError

if TYPE_CHECKING:
    from unstall.analysis.result import Report

_SCREEN = "-"
_MAX_TRIALS = 12
_FILE_WIDTH = 180  # room for every column of a graph's table


class _ReportCommand(click.Command):
    """`--graph` takes the next word as its file unless that is an option or a folder."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        words = list(args)
        for at, word in enumerate(args):
            if word == "--graph" and not _is_file(args[at + 1 : at + 2], args[:at] + args[at + 2 :]):
                words[at] = f"--graph={_SCREEN}"
        return super().parse_args(ctx, words)


def _is_file(following: list[str], others: list[str]) -> bool:
    if not following or following[0].startswith("-") or os.path.isdir(following[0]):
        return False
    # A word without a suffix is more likely a mistyped folder, unless the folder is given too.
    return bool(Path(following[0]).suffix) or any(map(os.path.isdir, others))


@click.command(cls=_ReportCommand, short_help="Show a run as text, JSON, a graph, a page or a trace.")
@click.argument("folder", metavar="DIR", type=flags.PATH)
@flags.json
@click.option("--graph", metavar="[FILE]", help="Draw the pipeline: as text, or into a .mmd, .md or .dot file.")
@click.option("--csv", metavar="PREFIX", help="Append a row for each epoch to PREFIX_detailed_breakdown.csv.")
@click.option("--trace", metavar="FILE", help="Also write a Chrome trace, for Perfetto.")
@flags.html
def report(
    folder: Path,
    format: str | None,
    graph: str | None,
    csv: str | None,
    trace: str | None,
    html: str | None,
    force: bool,
) -> None:
    """Report on a run, a benchmark or a history: finished, killed or still growing.

    \b
    unstall report DIR --graph
    unstall report DIR --html report.html --trace trace.json
    """
    from unstall.api.runs import load
    from unstall.report import breakdown, graph_files
    from unstall.runfile import history

    drawing = None if graph == _SCREEN else graph
    if drawing is not None and Path(drawing).suffix.lower() not in graph_files.SUFFIXES:
        raise UsageError(f"--graph {graph} is of no known form. Name a .mmd or .md file for Mermaid, or a .dot file.")
    drawn, page, traced = outputs.claim_all({"--graph": drawing, "--html": html, "--trace": trace}, force=force)
    if history.is_history(folder):
        _report_history(folder, format, page, {"--graph": graph, "--csv": csv, "--trace": trace})
        return
    if traced:
        _refuse_benchmark(folder)
    result = load(folder)
    if drawn:
        _write_graph(drawn, result)
    if csv is not None:
        breakdown.append(csv, result)
        screen.announce_rows(csv)
    if format or not graph:
        screen.show(result, sys.stdout, format)
    else:
        _show_graph(result)
    outputs.write_html(page, result)
    if traced:
        _write_trace(traced, folder)


def _report_history(folder: Path, format: str | None, page: Path | None, of_runs: dict[str, str | None]) -> None:
    from unstall.api.comparisons import History

    if option := next((name for name, value in of_runs.items() if value is not None), None):
        raise UsageError(f"{folder} is a history, which keeps too little for {option}. Give a run's folder.")
    trends = History(folder).trends()
    screen.show(trends, sys.stdout, format)
    outputs.write_html(page, trends)


def _show_graph(result: Report) -> None:
    from unstall.api import formats
    from unstall.report import graph_text

    if sys.stdout.isatty() or os.environ.get("COLUMNS"):
        screen.show(graph_text.of_report(result), sys.stdout)
    else:
        screen.write(formats.render(graph_text.of_report(result), "text", width=_FILE_WIDTH, colour=False), sys.stdout)


def _write_graph(path: Path, result: Report) -> None:
    from unstall.report import graph_files, graph_text

    if not graph_text.drawn(result):
        raise UsageError(f"The run has no graph, so {path} was not written. `unstall report --graph` says why.")
    with outputs.whole(path) as file:
        file.write(graph_files.render(result, path.suffix.lower()))


def _refuse_benchmark(folder: Path) -> None:
    from unstall.runfile import documents

    if not documents.is_benchmark(folder):
        return
    trials = documents.read_trials(folder)
    firsts = {trial.name: path for path, trial in reversed(trials.items())}
    choices = [
        f"\n  {shlex.quote(str(trial))}  ({name!r})" for name, trial in sorted(firsts.items(), key=lambda x: x[1])
    ]
    advice = f"Give the folder of one trial:{''.join(choices[:_MAX_TRIALS])}" if trials else "No trial has ended yet."
    raise UsageError(f"{folder} is a benchmark, and a trace is of one run. {advice}")


def _write_trace(path: Path, folder: Path) -> None:
    from unstall.report import trace
    from unstall.runfile.reader import read_run

    run = read_run(folder)
    with outputs.whole(path) as file:
        trace.write(run, file)
