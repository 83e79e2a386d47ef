"""The parts of a run's screen as blocks, so that the page has the same words and tables."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from rich.console import RenderableType
from rich.padding import Padding
from rich.table import Table

from unstall.analysis.result import Loader, Report
from unstall.report import terminal, terminal_loaders
from unstall.report.page import Grid, Heading, Page

_MAX_OTHERS = 32


def loaders(report: Report, in_full: Sequence[Loader]) -> Page:
    """Those in full, the table of ranks, and a line for each other loader."""
    page = [block for loader in in_full for block in _titled(terminal_loaders.in_full(loader, report, wide=True))]
    if len(ranks := terminal_loaders.first_of_each_rank(report)) > 1:
        page += [Heading("Ranks"), *_page([terminal_loaders.rank_table(ranks, report, wide=True)])]
    listed = set(map(id, (*ranks, *in_full)))
    others = [loader for loader in report.loaders if id(loader) not in listed]
    page += [block for loader in others[:_MAX_OTHERS] for block in _titled(terminal_loaders.in_brief(loader, report))]
    return page + [f"{len(others) - _MAX_OTHERS:,} more in --json."] * (len(others) > _MAX_OTHERS)


def program(report: Report) -> Page:
    """Its command, and what it used."""
    return _page(terminal.program(report))


def _titled(parts: Iterable[RenderableType]) -> Page:
    title, *rest = _page(parts)
    return [Heading(str(title)), *rest]


def _page(parts: Iterable[RenderableType]) -> Page:
    page: Page = []
    for given in parts:
        part = given.renderable if isinstance(given, Padding) else given
        if isinstance(part, Table):
            rows = list(zip(*(map(str, column.cells) for column in part.columns), strict=True))
            left = tuple(at for at, column in enumerate(part.columns) if column.justify == "left")
            page += filter(None, [Grid([str(c.header) for c in part.columns], rows, left), str(part.caption or "")])
        elif text := str(part):
            page.append(text)
    return page
