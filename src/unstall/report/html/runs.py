"""The page of a run, an emulation or a benchmark."""

from __future__ import annotations

from collections.abc import Callable

from unstall.analysis.result import Loader, Report
from unstall.analysis.timeline.views.records import Extras
from unstall.benchmarking.result import Benchmark, Configuration
from unstall.common import units
from unstall.report import emulation_pages, graph_text, io_pages, terminal_loaders
from unstall.report.html import advice, blocks, charts, choosing, graph, screen, widgets
from unstall.report.html.markup import Content, Html, Section, joined, tag
from unstall.report.page import Heading, Page, Tone
from unstall.runfile.emulation import Emulation

_TONES: dict[str, Tone] = {"input-bound": "bad", "compute-bound": "good", "inconclusive": "unsure"}
_IO_ROWS = 15
_BLAME = "Each node is shaded by its share of the loop's wait."
_CUT_OFF = "This run was cut off or is still going. The figures cover what was recorded."


def of_run(report: Report, extras: Extras) -> tuple[Html, list[Section]]:
    """The verdict, and the sections under it."""
    loaders, view, leading = choosing.in_full(report), extras.views.get(""), terminal_loaders.leading(report)

    def each(draw: Callable[[Loader], Html]) -> Html:
        drawn = [(loader, html) for loader in loaders if (html := draw(loader))]
        titled = len(report.loaders) > 1
        return joined((tag("h3", graph_text.title(one, report)) if titled else None, html) for one, html in drawn)

    graphs = each(lambda loader: graph.render(loader.graph))
    nothing = tag("p", "Nothing was found that is worth fixing.") if report.verdict == "compute-bound" else None
    notes: Page = [Heading("Note:", note) for note in report.notes]
    return _top(report, leading), [
        Section("Fixes", joined(advice.findings(report.findings, report.loaders) or nothing)),
        Section("Pipeline", graphs and joined(blocks.hint(_BLAME), graphs)),
        Section("Timeline", widgets.timeline(view) if view else blocks.hint(extras.missing)),
        Section("Flame graph", widgets.flames(view, titled=len(report.loaders) > 1) if view else Html()),
        Section("What if", each(advice.what_if)),
        Section("Source", each(lambda loader: advice.sources(loader, report, extras))),
        Section("Storage", blocks.render(io_pages.of_report(report, leading, _IO_ROWS))),
        Section("Loaders", blocks.render(screen.loaders(report, loaders))),
        Section("Program", blocks.render([*screen.program(report), *notes])),
    ]


def of_benchmark(benchmark: Benchmark, page: Page, extras: Extras) -> tuple[Html, list[Section]]:
    """`page` has the overview, and then a heading for each configuration."""
    starts = [at for at, block in enumerate(page) if isinstance(block, Heading)]
    overview, *parts = (page[at:end] for at, end in zip(starts, [*starts[1:], len(page)], strict=True))
    assert isinstance(overview[0], Heading)
    in_full, count = set(map(id, choosing.in_full(benchmark))), len(benchmark.loaders)
    # The findings are shown as in a run, and not as lines.
    worded = tuple(f"{finding.message} Fix: {finding.remedy}" for finding in benchmark.findings)
    details = (
        (
            blocks.render(block for block in part if not (isinstance(block, str) and block.endswith(worded))),
            advice.findings([finding for finding in benchmark.findings if finding.loader == one.name], [one]),
            _closer_look(one, benchmark, extras) if id(one) in in_full else None,
        )
        for one, part in zip(benchmark.loaders, parts, strict=False)
    )
    notes = [blocks.render(part) for part in parts[count:]]
    top = blocks.verdict(overview[0], notes, charts.bars([_rate(one) for one in benchmark.loaders]))
    return top, [
        Section("Figures", blocks.render(overview[1:])),
        Section("Configurations", joined(details, blocks.hint(extras.missing))),
        Section("Storage", blocks.render(io_pages.of_report(benchmark, None, _IO_ROWS))),
    ]


def _top(report: Report, loader: Loader | None) -> Html:
    heading = Heading(report.verdict.upper(), report.reason, _TONES[report.verdict])
    more: list[Content] = []
    if report.emulation is not None:
        title, *lines = emulation_pages.lines(report.emulation)
        more += [
            tag("p", line) for line in lines[1:] + [f"{report.verdict.capitalize()}: {report.reason}"] * bool(loader)
        ]
        heading = Heading(title, "".join(lines[:1]), _tone(report.emulation))
    if report.verdict == "input-bound" and loader and (place := terminal_loaders.first_place(loader, report)):
        more.append(tag("p", f"Look first at {place}."))
    if not report.complete:
        more.append(tag("p.note", _CUT_OFF))
    figures = {
        "waiting for data": report.wait_fraction is not None and units.percent(report.wait_fraction),
        "with a perfect loader": report.max_speedup and f"up to {units.ratio(report.max_speedup)}",
        "samples/s": loader and loader.samples_per_second and units.number(loader.samples_per_second),
        "peak memory": report.memory.peak_bytes and units.size(report.memory.peak_bytes),
    }
    if report.emulation is not None:
        del figures["samples/s"]  # its own, by DLIO's formula, is above
    elif report.missing_ranks or any(one.rank for one in report.loaders):
        figures = {name.replace("samples/s", "samples/s on one rank"): value for name, value in figures.items()}
    known = [(name, value) for name, value in figures.items() if isinstance(value, str)]
    return blocks.verdict(heading, more, blocks.figures(*known) if known else None)


def _tone(emulation: Emulation) -> Tone:
    if emulation.utilisation is None or emulation.required_utilisation is None:
        return "plain"
    return "good" if emulation.utilisation >= emulation.required_utilisation else "bad"


def _rate(one: Configuration) -> charts.Mark:
    if not one.repeats:
        return charts.Mark(one.name, None, None, None, "", "failed")
    rate = one.steady or one
    said = f"{units.number(rate.samples_per_second)} samples/s" if rate.samples_per_second else units.NOT_MEASURED
    return charts.Mark(one.name, rate.samples_per_second, rate.low, rate.high, said + " with warm-up" * (rate is one))


def _closer_look(one: Configuration, benchmark: Benchmark, extras: Extras) -> Html:
    view = extras.views.get(one.name)
    return joined(
        blocks.folded("Pipeline", graph.render(one.graph)),
        blocks.folded(f"Timeline of repeat {choosing.typical(one).number}", widgets.timeline(view) if view else None),
        blocks.folded("Flame graph", widgets.flames(view, titled=False) if view else None),
        blocks.folded("What if", advice.what_if(one)),
        blocks.folded("Source", advice.sources(one, benchmark, extras)),
    )
