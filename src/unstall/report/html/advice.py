"""The findings in order, the predictions, and the source lines at fault."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from unstall.analysis.result import Finding, Loader, Prediction, Report, Stage
from unstall.analysis.timeline.views.records import Excerpt, Extras
from unstall.common import units
from unstall.report.html import blocks, charts, choosing
from unstall.report.html.markup import Html, joined, tag
from unstall.report.terminal_advice import describe

_MAX_OPEN = 6
_CURVES = ("num_workers", "prefetch_factor")


def findings(listed: Sequence[Finding], loaders: Sequence[Loader]) -> Html:
    """In their order. Each names its loader and its rank if `loaders` has several."""
    several = len({(loader.name, loader.role) for loader in loaders}) > 1
    ranks = any(loader.rank for loader in loaders)
    items = [_finding(finding, several, ranks) for finding in listed]
    first, rest = (tag("ol.fixes", some) if some else None for some in (items[:_MAX_OPEN], items[_MAX_OPEN:]))
    return tag("div.ranked", first, blocks.folded("More findings", rest)) if items else Html()


def what_if(loader: Loader) -> Html:
    """A curve for each setting that has several values, and every change by its gain."""
    if not loader.what_if:
        return Html()
    unit = "samples/s" if loader.samples_per_second else "times as fast"
    measured = loader.samples_per_second or 1
    curves = (charts.line(f"{unit} by {name}", list(_curve(loader, name)), units.number, measured) for name in _CURVES)
    ranked = sorted((p for p in loader.what_if if p.change != _now(loader)), key=lambda p: -p.speedup)
    marks = [_mark(describe(p) + " *" * bool(p.caveat), p) for p in ranked]
    now = f"the measured {units.number(loader.samples_per_second)} samples/s" if loader.samples_per_second else "now"
    return joined(
        tag("div.pair", curves),
        charts.bars(marks, measured),
        blocks.hint(f"Bands and whiskers are the predictions' intervals, and the dashed line is {now}."),
        (blocks.hint(f"* {caveat}") for caveat in dict.fromkeys(p.caveat for p in ranked if p.caveat)),
    )


def sources(loader: Loader, report: Report, extras: Extras) -> Html:
    """The lines of its largest stages."""
    read = ((s, extras.excerpts.get((s.file or "", s.line or 0))) for s in choosing.at_fault(loader, report))
    return joined(_source(stage, excerpt) for stage, excerpt in read if excerpt)


def _finding(finding: Finding, several: bool, ranks: bool) -> Html:
    facts = (finding.location, finding.loader if several else None, f"rank {finding.rank}" if ranks else None)
    lead = "its loop gains about " if several else "gains about "
    gain = tag("p.gain", lead, tag("b", units.ratio(finding.speedup))) if finding.speedup else None
    title = tag("h3", finding.code, " ", tag("small", ", ".join(filter(None, facts))))
    return tag("li", gain, title, tag("p", finding.message), tag("p", tag("strong", "Fix: "), finding.remedy))


def _now(loader: Loader) -> dict[str, object]:
    return {"num_workers": loader.num_workers or 0}


def _curve(loader: Loader, setting: str) -> Iterator[charts.Mark]:
    for one in loader.what_if:
        if setting in one.change:
            yield _mark(str(one.change[setting]), one)._replace(flag="now" * (one.change == _now(loader)))


def _mark(name: str, one: Prediction) -> charts.Mark:
    said = units.ratio(one.speedup)
    if one.samples_per_second is None:
        return charts.Mark(name, one.speedup, None, None, said)
    said += f", {units.number(one.samples_per_second)}/s ({units.number(one.low)} to {units.number(one.high)})"
    return charts.Mark(name, one.samples_per_second, one.low, one.high, said)


def _source(stage: Stage, excerpt: Excerpt) -> Html:
    lines = (
        tag("mark" if number == stage.line else "span", tag("i", str(number)), text)
        for number, text in enumerate(excerpt.lines, excerpt.first)
    )
    share = tag("span.share", tag("b", units.percent(stage.share)), " of the loading time")
    return tag(
        "figure.source",
        tag("figcaption", tag("span", tag("strong", stage.name), " ", tag("small", stage.location)), share),
        tag("p.note", excerpt.caution) if excerpt.caution else None,
        tag("pre.scroll", tag("code", lines)) if excerpt.lines else None,
    )
