"""Choose the renderer for a result."""

from __future__ import annotations

from unstall.analysis.result import Report
from unstall.analysis.timeline.views.records import Extras
from unstall.benchmarking import pages
from unstall.benchmarking.result import Benchmark, MemoryAdvice, Tuning
from unstall.common.errors import UsageError
from unstall.comparison import pages as pages_module
from unstall.comparison.result import Check, Comparison, Trends
from unstall.report import emulation_pages, json, markdown, terminal, terminal_page
from unstall.report.page import Page
from unstall.runfile.emulation import Capacity

Result = Report | Tuning | MemoryAdvice | Comparison | Check | Trends | Capacity
Shown = Result | Page


def render(result: Shown, format: str, *, width: int = 100, colour: bool = False, extras: Extras | None = None) -> str:
    """`format` is text, json, markdown or html. A report's HTML has `extras` too."""
    if format == "json":
        return json.render(result)
    page = _page(result)
    if format == "html" and (page is not None or isinstance(result, Report)):
        from unstall.report.html import document

        return document.render(result, page, extras or Extras())
    if page is not None:
        return markdown.render(page) if format == "markdown" else terminal_page.render(page, width=width, colour=colour)
    if not isinstance(result, Report) or format == "markdown":
        raise UsageError(f"A {type(result).__name__} cannot be shown as {format}. Give a result of bench or compare.")
    return terminal.render(result, width=width, colour=colour)


def _page(result: Shown) -> Page | None:
    match result:
        case list():
            return result
        case Benchmark():
            return pages.of_benchmark(result)
        case Tuning():
            return pages.of_tuning(result)
        case MemoryAdvice():
            return list(pages.of_memory(result))
        case Comparison():
            return pages_module.of_comparison(result)
        case Check():
            return pages_module.of_check(result)
        case Trends():
            return pages_module.of_trends(result)
        case Capacity():
            return emulation_pages.of_capacity(result)
    return None
