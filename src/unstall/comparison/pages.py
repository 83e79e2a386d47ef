"""The pages for a ranking, a gate and a history."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import groupby

from unstall.common import units
from unstall.comparison.gating import NOTABLY_ADJUSTED, plain_change
from unstall.comparison.result import (
    Check,
    Comparison,
    Difference,
    Entry,
    Gate,
    Outcome,
    Point,
    Ranking,
    Series,
    StageChange,
    Trends,
)
from unstall.report.document import Block, Heading, Page, Table, Tone

_TONES: dict[Outcome, Tone] = {
    "regressed": "bad",
    "improved": "good",
    "unchanged": "good",
    "inconclusive": "unsure",
}
_MAX_STAGES, _MAX_DIFFERENCES, _MAX_PLOTTED, _BAR = 3, 8, 60, 30


def of_comparison(comparison: Comparison) -> Page:
    """A table for each ranking, and what sets each row apart from the first."""
    return [block for ranking in comparison.rankings for block in _ranking(ranking)] + _notes(comparison.notes)


def of_check(check: Check) -> Page:
    """The outcome, each gate, and what moved."""
    page: Page = [Heading(check.outcome.upper(), check.reason, _TONES[check.outcome]), _gates(check.gates)]
    if check.stages:
        moved = [
            (
                s.name,
                s.location or "",
                units.duration(s.baseline_seconds),
                units.duration(s.seconds),
                units.change(s.change),
            )
            for s in check.stages[: 2 * _MAX_STAGES]
        ]
        page += [
            Heading("Stages that moved"),
            Table(("", "line", "a sample took", "now", "of all stages"), moved, (0, 1)),
        ]
    if check.differences:
        page.append(Heading("Differences:", _differences(check.differences)))
    return page + _notes(check.notes)


def of_trends(trends: Trends, *, plot: bool = True) -> Page:
    """Each series with its steps; as a list of all points, or as bars for the latest."""
    page = [block for series in trends.series for block in _series(series, plot)] or [Heading("No results yet.")]
    return page + _notes(trends.notes)


def _gates(gates: Sequence[Gate]) -> Table:
    """Names and metrics share a column, as there is no room for two."""
    adjusted = any(plain_change(gate) is not None for gate in gates)
    lone = gates[0].metric if len({gate.metric for gate in gates}) == 1 else ""
    columns = (lone, "baseline", "now", "change", *["without noise"] * adjusted, "99% interval", "outcome")
    rows: list[Sequence[str]] = []
    for name, own in groupby(gates, lambda gate: " ".join(filter(None, (gate.scenario, gate.name)))):
        rows += [] if lone else [(f"{name}:", *[""] * (len(columns) - 1))]
        rows += [
            (
                name if lone else gate.metric,
                *(_gated(value, gate) for value in (gate.baseline, gate.value)),
                *_changes(gate)[: 1 + adjusted],
                "" if gate.low is None else f"{units.change(gate.low)} to {units.change(gate.high)}",
                gate.outcome,
            )
            for gate in own
        ]
    return Table(columns, rows, left=(0, len(columns) - 1), extra=(1, 2))


def _gated(value: float | None, gate: Gate) -> str:
    """Without a unit that the metric's name spells out."""
    shown = units.quantity(value, gate.unit)
    return shown.removesuffix(f" {gate.unit}") if gate.unit in ("samples/s", "batches/s") else shown


def _changes(gate: Gate) -> tuple[str, str]:
    """That of the two values beside it, and the one that the interval and the outcome are about."""
    if gate.change is None:
        return "", ""
    plain = plain_change(gate)
    return units.change(gate.change if plain is None else plain), units.change(gate.change)


def _notes(notes: Sequence[str]) -> Page:
    return [Heading("Note:", note, "unsure") for note in notes]


def _title(scenario: str | None, name: str) -> str:
    return f"{scenario}: {name}" if scenario else name


def _ranking(ranking: Ranking) -> Iterator[Block]:
    yield Heading(_title(ranking.scenario, ranking.metric), f"({ranking.better} is better)")
    rows = [
        (
            "" if entry.rank is None else f"{entry.rank}{' (tie)' * entry.tied}",
            entry.name,
            "failed" if entry.error and entry.value is None else units.quantity(entry.value, ranking.unit),
            _interval(entry, ranking.unit),
            _ratio(entry),
            str(entry.observations),
        )
        for entry in ranking.entries
    ]
    yield Table(("rank", "", "value", "95% interval", "ratio to the first", "runs"), rows, (0, 1, 4), extra=(5, 3))
    if any(_is_adjusted(entry, ranking.entries[0]) for entry in ranking.entries):
        yield "The ratios allow for the machine's noise, round by round, so they differ from those of the values."
    for entry in ranking.entries:
        in_name = {*entry.name.split(), *(f"factory={one.value}" for one in entry.differences)}
        differences = [one for one in entry.differences if f"{one.name}={one.value}" not in in_name]
        parts = (entry.error, differences and f"Differs in {_differences(differences)}", _stages(entry.stages))
        if said := " ".join(part for part in parts if part):
            yield f"{entry.name}: {said}"


def _is_adjusted(entry: Entry, first: Entry) -> bool:
    if entry.ratio is None or entry.value is None or not first.value:
        return False
    return abs(entry.value / first.value - entry.ratio) >= NOTABLY_ADJUSTED * entry.ratio


def _interval(row: Entry | Point, unit: str) -> str:
    bounds = (units.quantity(bound, unit) for bound in (row.low, row.high) if bound is not None)
    return " to ".join(bound if unit in ("s", "B") else bound.removesuffix(f" {unit}") for bound in bounds)


def _ratio(entry: Entry) -> str:
    if entry.ratio is None:
        return ""
    bounds = "" if entry.ratio_low is None else f" ({entry.ratio_low:.3g} to {entry.ratio_high:.3g})"
    return f"{entry.ratio:.3g}x{bounds}"


def _differences(differences: Sequence[Difference]) -> str:
    shown = [f"{one.name} ({one.value}, not {one.baseline})" for one in differences[:_MAX_DIFFERENCES]]
    rest = len(differences) - len(shown)
    return ", ".join(shown) + f" and {rest} more in --json" * bool(rest) + "."


def _stages(stages: Sequence[StageChange]) -> str:
    moved = [
        f"{s.name} ({units.duration(s.seconds)}, not {units.duration(s.baseline_seconds)})"
        for s in stages[:_MAX_STAGES]
    ]
    return f"Stages, for each sample: {', '.join(moved)}." if moved else ""


def _series(series: Series, plot: bool) -> Iterator[Block]:
    yield Heading(_title(series.scenario, series.name), f"{series.metric} ({series.better} is better)")
    steps = {step.index: step for step in series.steps}
    points = list(enumerate(series.points))[-_MAX_PLOTTED if plot else 0 :]
    least, most = (pick(0, *(point.value for _, point in points)) for pick in (min, max))
    rows = [
        (
            _when(point.created),
            (point.commit or "")[:10],
            units.quantity(point.value, series.unit),
            "\N{FULL BLOCK}" * round(_BAR * (point.value - least) / (most - least or 1))
            if plot
            else _interval(point, series.unit),
            f"step: {units.change(steps[at].change)}" if at in steps else "",
        )
        for at, point in points
    ]
    yield Table(("UTC", "commit", "value", "" if plot else "95% interval", ""), rows, left=(0, 1, 3, 4), extra=(1,))
    for step in series.steps:
        levels = " to ".join(units.quantity(value, series.unit) for value in (step.before, step.after))
        began = _when(step.created) + (f", commit {step.commit[:10]}" if step.commit else "")
        differences = [one for one in step.differences if one.name != "commit"]
        causes = (differences and f"Differs in {_differences(differences)}", _stages(step.stages))
        yield " ".join([f"It {step.outcome} from {levels}, beginning at {began}.", *(one for one in causes if one)])


def _when(created: str | None) -> str:
    return (created or "").replace("T", " ").removesuffix("Z")
