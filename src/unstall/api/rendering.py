"""Render any result in any format: pick the feature that builds its document, and then the format's renderer."""

from __future__ import annotations

from typing import Literal, Protocol, get_args, runtime_checkable

import msgspec

from unstall.analysis.result import Report
from unstall.benchmarking.pages import benchmark_document, memory_document
from unstall.benchmarking.result import Benchmark, MemoryAdvice
from unstall.common.arguments import argument_error
from unstall.common.errors import UsageError
from unstall.comparison.pages import check_document, comparison_document, trends_document
from unstall.comparison.result import Check, Comparison, Trends
from unstall.emulate.pages import capacity_document
from unstall.report import run_pages
from unstall.report.document import Document
from unstall.report.renderers import markdown, terminal
from unstall.runfile.emulation import Capacity
from unstall.tuning.result import Tuning, tuning_document

Result = Report | Tuning | MemoryAdvice | Comparison | Check | Trends | Capacity
Format = Literal["text", "json", "markdown", "html"]
# `load` stores a report's `Origin` under this name. It is no field, so it stays out of the JSON and of `==`.
ORIGIN = "_origin"


@runtime_checkable
class HasReport(Protocol):
    """Something that can load its report, such as a `Recording`."""

    def report(self) -> Report:
        """Return the report."""


def render(result: Result | HasReport, format: Format = "text") -> str:
    """Return what the command would print or write for a result."""
    if format not in get_args(Format):
        raise UsageError(f"format must be 'text', 'json', 'markdown' or 'html', not {format!r}.")
    if isinstance(result, HasReport):
        result = result.report()
    if not isinstance(result, Result):
        raise argument_error("result", "what load, bench, tune, compare, check or History.trends returns", result)
    return render_as(result, format)


def render_as(result: Result | Document, format: str, *, width: int = 100, colour: bool = False) -> str:
    """Render a result or a ready document. `width` and `colour` apply to text."""
    if format == "json":
        return render_json(result)
    document = result if isinstance(result, Document) else build_document(result, detailed=format == "html")
    if format == "html":
        from unstall.report.renderers import html

        return html.render(document)
    if format == "markdown":
        return markdown.render(document)
    return terminal.render(document, width=width, colour=colour)


def render_text(result: Result, *, width: int = 100, colour: bool = False) -> str:
    """Render a result for a terminal."""
    return render_as(result, "text", width=width, colour=colour)


def render_json(result: object) -> str:
    """Render a result as JSON, whose keys are the fields of the result's class."""
    return msgspec.json.format(msgspec.json.encode(result), indent=2).decode()


def render_for_notebook(result: Result | HasReport) -> str:
    """Render a result as an HTML page in a frame of its own."""
    from unstall.report.renderers import html

    return html.wrap_in_frame(render(result, "html"))


def build_document(result: Result, *, detailed: bool) -> Document:
    """Build a result's document. A `detailed` one also has the blocks for which files must be read."""
    match result:
        case Benchmark():
            return benchmark_document(result, detailed=detailed)
        case Report() if detailed:
            return run_pages.detailed_document(result, getattr(result, ORIGIN, None))
        case Report():
            return run_pages.brief_document(result)
        case Tuning():
            return tuning_document(result)
        case MemoryAdvice():
            return memory_document(result)
        case Comparison():
            return comparison_document(result)
        case Check():
            return check_document(result)
        case Trends():
            return trends_document(result)
        case Capacity():
            return capacity_document(result)


# The result classes lie beneath the renderers and cannot import them, so they get their notebook method here.
for _result_class in get_args(Result):
    _result_class._repr_html_ = render_for_notebook
