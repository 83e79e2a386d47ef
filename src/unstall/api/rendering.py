"""`render`, and the way in which results show themselves in a notebook."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal, get_args

from unstall.analysis.result import Report
from unstall.api import formats
from unstall.common import arguments
from unstall.common.errors import UsageError

if TYPE_CHECKING:
    from unstall.api.runs import Recording

ORIGIN = "_origin"  # of a report that `load` made. It is no field, so it is in neither the JSON nor a comparison.


def render(result: formats.Result | Recording, format: Literal["text", "json", "markdown", "html"] = "text") -> str:
    """What the command would print or write for a result. A run's report has no Markdown form."""
    from unstall.api.runs import Recording

    if format not in ("text", "json", "markdown", "html"):
        raise UsageError(f"format must be 'text', 'json', 'markdown' or 'html', not {format!r}.")
    result = result.report() if isinstance(result, Recording) else result
    if not isinstance(result, formats.Result):
        raise arguments.wrong("result", "what load, bench, tune, compare, check or History.trends returns", result)
    if format == "html" and isinstance(result, Report):
        from unstall.api import extras

        return formats.render(result, format, extras=extras.gather(result, getattr(result, ORIGIN, None)))
    return formats.render(result, format)


def inline(result: formats.Result | Recording) -> str:
    """The page in a frame of its own."""
    from unstall.report.html import document

    return document.framed(render(result, "html"))


# The records lie beneath the renderers and cannot call them, so they are given their method from here.
for _kind in get_args(formats.Result):
    _kind._repr_html_ = inline
