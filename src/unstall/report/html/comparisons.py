"""The pages of rankings, gates and histories: their usual words and tables, with a chart for each."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from unstall.analysis.timeline.views import thinning
from unstall.common import units
from unstall.comparison import pages
from unstall.comparison.result import Check, Comparison, Gate, Ranking, Series, Trends
from unstall.report.html import blocks, charts
from unstall.report.html.markup import Html, Section, joined
from unstall.report.page import Grid, Heading, Page

_MAX_POINTS, _MAX_ROWS, _MAX_NAMED = 600, 200, 3


def of_comparison(comparison: Comparison) -> tuple[Html, list[Section]]:
    """It opens on the first ranking's winner."""
    notes = pages.of_comparison(Comparison(rankings=(), notes=comparison.notes))
    top = blocks.verdict(Heading("Comparison", _winner(comparison.rankings)))
    rankings = joined(map(_ranking, comparison.rankings))
    return top, [Section("Rankings", rankings), Section("Notes", blocks.render(notes))]


def of_check(check: Check, page: Page) -> tuple[Html, list[Section]]:
    """It opens on the outcome."""
    heading, table, *rest = page
    assert isinstance(heading, Heading)
    chart = charts.bars([_change(gate) for gate in check.gates], 0)
    legend = chart and blocks.hint("Each bar is the change without the machine's noise; its whisker, the 99% interval.")
    gates = joined(chart, legend, blocks.render([table]))
    return blocks.verdict(heading), [Section("Gates", gates), Section("Details", blocks.render(rest))]


def of_trends(trends: Trends) -> tuple[Html, list[Section]]:
    """It opens on the number of steps."""
    steps = [step for series in trends.series for step in series.steps]
    worse = sum(step.outcome == "regressed" for step in steps)
    counts = f"{worse} for the worse, {len(steps) - worse} for the better" if steps else "none"
    text = f"Lasting changes in {len(trends.series):,} series: {counts}." if trends.series else "No results yet."
    notes = blocks.render([Heading("Note:", note) for note in trends.notes])
    series = joined(map(_series, trends.series))
    return blocks.verdict(Heading("History", text)), [Section("Series", series), Section("Notes", notes)]


def _winner(rankings: Sequence[Ranking]) -> str:
    best = [entry for ranking in rankings[:1] for entry in ranking.entries if entry.rank == 1]
    if not best:
        return "Nothing could be ranked."
    names = ", ".join(entry.name for entry in best[:_MAX_NAMED]) + " and others" * (len(best) > _MAX_NAMED)
    scenario = f" in {rankings[0].scenario}" if rankings[0].scenario else ""
    return f"{'First' if len(best) == 1 else 'Tied for first'} by {rankings[0].metric}{scenario}: {names}."


def _ranking(ranking: Ranking) -> Html:
    heading, *rest = pages.of_comparison(Comparison(rankings=(ranking,), notes=()))
    marks = [
        charts.Mark(e.name, e.value, e.low, e.high, units.quantity(e.value, ranking.unit)) for e in ranking.entries
    ]
    return joined(blocks.render([heading]), charts.bars(marks), blocks.render(rest))


def _change(gate: Gate) -> charts.Mark:
    name = " ".join(filter(None, (gate.scenario, gate.name, gate.metric)))
    flag = "regressed" * (gate.outcome == "regressed")
    return charts.Mark(name, gate.change, gate.low, gate.high, units.change(gate.change), flag)


def _series(series: Series) -> Html:
    heading, table, *steps = pages.of_trends(Trends(series=(series,)), plot=False)
    assert isinstance(table, Grid)
    flags = {step.index: units.change(step.change) for step in series.steps}
    kept = thinning.extremes(np.array([point.value for point in series.points]), _MAX_POINTS).tolist()
    marks = [
        charts.Mark((p.created or "")[:10], p.value, p.low, p.high, " ".join(table.rows[at][1:3]), flags.get(at, ""))
        for at in sorted({*kept, *flags})
        for p in [series.points[at]]
    ]
    chart = charts.line("Results in order, oldest first", marks, lambda v: units.quantity(v, series.unit))
    latest = Grid(table.columns, table.rows[-_MAX_ROWS:], table.left)
    listed = "All values" if len(table.rows) <= _MAX_ROWS else f"The latest {_MAX_ROWS} values"
    return joined(blocks.render([heading]), chart, blocks.render(steps), blocks.folded(listed, blocks.render([latest])))
