"""The report as one screen: first the possible gain, then the cause, then the figures behind them."""

from __future__ import annotations

import shlex
from collections.abc import Iterator

from rich.console import RenderableType
from rich.text import Text

from unstall.analysis.result import Gpu, Report
from unstall.common import units
from unstall.report import emulation_pages, io_pages, terminal_advice, terminal_page
from unstall.report.terminal_loaders import first_of_each_rank, first_place, in_brief, in_full, leading, rank_table
from unstall.report.terminal_parts import indented, printed, text

_STYLES = {"input-bound": "bold red", "compute-bound": "bold green", "inconclusive": "bold yellow"}
_MAX_FILES = 5
_MAX_OTHERS = 8
_MAX_GPUS = 16
_MAX_COMMAND = 160
_WIDE = 72


def render(report: Report, *, width: int = 100, colour: bool = False) -> str:
    """The text, with ANSI colours if asked for."""
    return printed(_parts(report, width), width, colour)


def _parts(report: Report, width: int) -> Iterator[RenderableType]:
    wide = width >= _WIDE
    if report.emulation is not None:
        title, *lines = emulation_pages.lines(report.emulation)
        yield text(title, "bold")
        yield from (indented(text(line)) for line in lines)
        if not report.loaders:
            yield from program(report)
            return
        yield Text()
    yield Text.assemble((report.verdict.upper(), _STYLES[report.verdict]), "  ", text(report.reason))
    if report.max_speedup is not None:
        yield text(f"A perfect loader would make it at most {units.ratio(report.max_speedup)} as fast.")
    shown = leading(report)
    if shown is not None:
        if report.verdict == "input-bound" and (place := first_place(shown, report)):
            yield text(f"Look first at {place}.")
        yield from in_full(shown, report, wide=wide)
    ranks = first_of_each_rank(report)
    if len(ranks) > 1:
        yield Text()
        yield indented(rank_table(ranks, report, wide=wide))
    in_table = {id(loader) for loader in ranks}
    others = [loader for loader in report.loaders if id(loader) not in in_table]
    for loader in others[:_MAX_OTHERS]:
        yield from in_brief(loader, report)
    if len(others) > _MAX_OTHERS:
        yield text(f"{units.count(len(others) - _MAX_OTHERS, 'more loader')} in --json.", "dim")
    if calls := io_pages.of_report(report, shown, _MAX_FILES):
        yield Text()
        yield from terminal_page.parts(calls, width)
    yield Text()
    yield from program(report)
    for note in report.notes:
        yield Text.assemble(("Note: ", "yellow"), text(note))
    yield from terminal_advice.findings(report)
    if shown is not None:
        yield from terminal_advice.best_changes(shown, wide=wide)


def _gpu_line(gpu: Gpu) -> str:
    memory = f"{units.size(gpu.peak_bytes)} of {units.size(gpu.total_bytes)}"
    return f"GPU {gpu.index} ({gpu.name}): busy {units.percent(gpu.utilisation)}, memory {memory}."


def program(report: Report) -> Iterator[RenderableType]:
    """Its command, and what it used."""
    command = shlex.join(report.command)
    command = command if len(command) <= _MAX_COMMAND else command[: _MAX_COMMAND - 3] + "..."
    ending = "" if report.complete else ", cut off"
    yield text("Program: ", "bold") + text(f"{command} ({units.duration(report.seconds)}{ending})")
    memory, cpu = report.memory, report.cpu
    cores = units.NOT_MEASURED if cpu.cores_used is None else f"{cpu.cores_used:.1f} cores"
    if cpu.cores_used is not None and cpu.cores_available is not None:
        cores += f" of {cpu.cores_available:g}"
    yield indented(
        text(
            f"Memory: peak {units.size(memory.peak_bytes)}, average {units.size(memory.average_bytes)}. "
            f"CPU: {cores}. Read: {units.size(report.io.read_bytes)}."
        )
    )
    yield from (indented(text(_gpu_line(gpu))) for gpu in report.gpus[:_MAX_GPUS])
