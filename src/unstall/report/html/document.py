"""Put a result's sections, the styles and the script into one file that can load nothing else."""

from __future__ import annotations

import base64
import hashlib
import html
import shlex
from importlib import resources

from unstall.analysis.result import Report
from unstall.analysis.timeline.views.records import Extras
from unstall.benchmarking.result import Benchmark
from unstall.common.version import VERSION
from unstall.comparison.result import Check, Comparison, Trends
from unstall.report.html import blocks, comparisons, runs
from unstall.report.html.markup import Html, Section, joined, tag
from unstall.report.page import Heading, Page

_STYLES = ("page.css", "figures.css")
_SCRIPTS = ("units.js", "drawing.js", "timeline.js", "flame.js", "page.js")
_POLICY = "default-src 'none'; script-src 'sha256-{}'; style-src 'unsafe-inline'; img-src data:; base-uri 'none'"
_FRAME = "box-sizing:border-box;width:100%;height:44rem;resize:vertical;border:1px solid #8884;border-radius:6px"
_MAX_SUBJECT, _LEAST_LINKED = 110, 3


def render(result: object, page: Page | None, extras: Extras) -> str:
    """`page` is the result's page for the terminal, which a run does not have."""
    top, every = _parts(result, page or [], extras)
    sections = [section for section in every if section.content]
    subject = shlex.join(result.command) if isinstance(result, Report) else ""
    subject = subject if len(subject) <= _MAX_SUBJECT else subject[: _MAX_SUBJECT - 3] + "..."
    links = [tag("a", one.title, href=f"#{_anchor(one)}") for one in sections if len(sections) >= _LEAST_LINKED]
    bar = tag("b", "unstall"), tag("span.links", links), tag("button.theme", "Dark", aria_pressed="false")
    main = (
        tag("p.subject", subject) if subject else None,
        top,
        (tag("section", tag("h2", one.title), one.content, id=_anchor(one), tabindex=-1) for one in sections),
    )
    footer = tag("footer", f"{extras.about} Made by unstall {VERSION}.".strip())
    script = Html('"use strict";\n' + _assets(_SCRIPTS))
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    head = joined(
        Html(f'<meta charset="utf-8"><meta name="generator" content="unstall {VERSION}">'),
        Html(f'<meta http-equiv="Content-Security-Policy" content="{_POLICY.format(digest)}">'),
        Html('<meta name="viewport" content="width=device-width, initial-scale=1"><link rel="icon" href="data:,">'),
        tag("title", f"unstall: {subject or type(result).__name__.lower()}"),
        tag("style", Html(_assets(_STYLES))),
        tag("script", script),
    )
    body = tag("body", tag("nav", tag("div", bar)), tag("main", main), footer)
    return f"<!doctype html>\n{tag('html', tag('head', head), body, lang='en')}\n"


def framed(document: str) -> str:
    """For a notebook. The sandbox keeps the page and the notebook out of each other's styles and scripts."""
    inside = html.escape(document)
    return f'<iframe title="unstall report" sandbox="allow-scripts" style="{_FRAME}" srcdoc="{inside}"></iframe>'


def _parts(result: object, page: Page, extras: Extras) -> tuple[Html, list[Section]]:
    match result:
        case Benchmark():
            return runs.of_benchmark(result, page, extras)
        case Report():
            return runs.of_run(result, extras)
        case Comparison():
            return comparisons.of_comparison(result)
        case Check():
            return comparisons.of_check(result, page)
        case Trends():
            return comparisons.of_trends(result)
    if page and isinstance(page[0], Heading):
        return joined(blocks.verdict(page[0]), blocks.render(page[1:], level=2)), []
    return blocks.render(page, level=2), []


def _anchor(section: Section) -> str:
    return section.title.lower().replace(" ", "-")


def _assets(names: tuple[str, ...]) -> str:
    folder = resources.files(__package__) / "assets"
    return "\n".join((folder / name).read_text(encoding="utf-8") for name in names)
