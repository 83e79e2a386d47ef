"""Decide whether results got worse than their baselines."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from unstall.common import units
from unstall.common.errors import UsageError
from unstall.comparison import change, choosing, differences, gaps, matching, trends
from unstall.comparison.change import Change, Side
from unstall.comparison.result import (
    FIRST_BATCH,
    PEAK_MEMORY,
    THROUGHPUTS,
    Check,
    Difference,
    Gate,
    Metric,
    Outcome,
    Result,
)

CONFIDENCE = 0.99
THRESHOLD = 0.05
# These two move more by themselves. Each has a threshold, and an amount below which no change counts.
_BESIDE_THROUGHPUT = {FIRST_BATCH.name: (0.25, 0.02), PEAK_MEMORY.name: (0.1, 16 << 20)}
_PRECISE = 0.05
_STAGE_DOUBT = 0.25  # of the whole change; with more, sampling noise could put the wrong stage first
NOTABLY_ADJUSTED = 0.01


@dataclass(frozen=True, kw_only=True)
class Rules:
    """`thresholds` are by metric; the one under "" is for throughput and the user's own metrics."""

    metrics: Sequence[Metric] = ()
    thresholds: Mapping[str, float] = field(default_factory=dict)
    noise: float | None = None
    any_machine: bool = False


def check(results: Sequence[Result], baselines: Sequence[Result], rules: Rules, *, from_history: bool) -> Check:
    """One gate for each thing and metric. The worst decides."""
    matched, notes = matching.match(choosing.sides(results), choosing.sides(baselines), from_history=from_history)
    asked = choosing.metrics(rules.metrics, [side for pair in matched for side in pair]) if rules.metrics else None
    planned = [(baseline, side, metric) for baseline, side in matched for metric in asked or _usual(baseline, side)]
    metrics = [metric for _, _, metric in planned]
    if unknown := rules.thresholds.keys() - {"", *(metric.name for metric in metrics)}:
        gated = choosing.listed(metric.name for metric in metrics)
        raise UsageError(f"There is a threshold for {min(unknown)}, which is not gated. These are: {gated}.")
    gates, found = [], list[Difference]()
    errors = [f"{side[-1].name}: {side[-1].error}" for side in choosing.sides(results) if side[-1].error]
    for stored, given, metric in planned:
        baseline, side = _comparable(stored, given, metric, notes, from_history=from_history)
        gate = _gate(baseline, side, metric, rules)
        if problem := gaps.not_finite(side, metric):
            gate = replace(_undecided(gate, problem), outcome="regressed", value=None)
        elif problem := gaps.lost_values(baseline, side, metric, is_asked=bool(asked)):
            gate = _undecided(gate, problem)
            errors.append(f"{gate.name}: {problem}")
        else:
            notes += filter(None, (gaps.blank_note(one, metric) for one in (baseline, side)))
        gates.append(gate)
        found += differences.of_results(baseline[-1], side[-1])
    checked = {(side[0].scenario, side[0].name) for _, side in matched}
    for side in (side for side in choosing.sides(results) if (side[0].scenario, side[0].name) not in checked):
        problems = (gaps.not_finite(side, metric) for metric in dict.fromkeys(metrics))
        errors += [f"{side[-1].name}: {problem}" for problem in problems if problem]
    gates = [g for g in gates if g.value is not None or g.baseline is not None or g.outcome == "regressed"] or gates
    deciding = min(gates, key=lambda gate: _urgency(gate, rules))
    if machine := list(dict.fromkeys(one.name for one in found if one.kind == "machine")):
        notes.append(f"The baseline is from another machine, which differs in: {', '.join(machine)}.")
    notes += [
        f"{side[0].name} was held against itself, which always passes. Give --against another run."
        for baseline, side in matched
        if side[0].kind != "records" and side[0].observations and change.is_same(baseline, side)
    ]
    for baseline, side in matched:
        notes += [f"{side[-1].name}: {note}" for note in side[-1].notes]
        notes += [f"{baseline[-1].name} (baseline): {note}" for note in baseline[-1].notes]
    notes += choosing.masked_notes(result for pair in matched for side in pair for result in side)
    return Check(
        outcome=deciding.outcome,
        reason=f"{deciding.name}: {deciding.reason}" if len(matched) > 1 else deciding.reason,
        metric=deciding.metric,
        change=deciding.change,
        low=deciding.low,
        high=deciding.high,
        stages=deciding.stages,
        other_machine=bool(machine),
        error=errors[0] if errors else None,
        gates=tuple(gates),
        differences=tuple(dict.fromkeys(found)),
        notes=tuple(dict.fromkeys(notes)),
    )


def is_settled(results: Sequence[Result]) -> bool:
    """Whether more rounds would add nothing to holding each result against the first."""
    sides = [[result] for result in results if result.observations]
    for side in sides[1:]:
        speed, *others = (_gate(sides[0], side, metric, Rules()) for metric in _usual(sides[0], side))
        if any(gate.outcome == "inconclusive" and _harm(gate) > 2 * gate.threshold for gate in others):
            return False
        if speed.change is not None and speed.low is not None and speed.high is not None:
            size, margin = abs(math.log1p(speed.change)), (math.log1p(speed.high) - math.log1p(speed.low)) / 2
            if margin > max(_PRECISE, size / 2) or speed.outcome == "inconclusive":
                return False
            if (
                speed.outcome in ("regressed", "improved")
                and differences.stage_doubt(sides[0], side) > _STAGE_DOUBT * size
            ):
                return False
    return True


def plain_change(gate: Gate) -> float | None:
    """That of the two means, if the gate's own is another: it may leave out odd rounds, or allow for slowed cores."""
    if gate.change is None or gate.value is None or not gate.baseline:
        return None
    plain = (gate.value - gate.baseline) / abs(gate.baseline)
    return None if abs(plain - gate.change) < NOTABLY_ADJUSTED else plain


def _usual(baseline: Side, side: Side) -> list[Metric]:
    """The memory of a run and that of a benchmark are different things."""
    kinds, metrics = {baseline[-1].kind, side[-1].kind}, choosing.metrics((), [baseline, side])
    return metrics if "records" in kinds else [*metrics, FIRST_BATCH, *([PEAK_MEMORY] * (len(kinds) == 1))]


def _comparable(
    baseline: Side, side: Side, metric: Metric, notes: list[str], *, from_history: bool
) -> tuple[Side, Side]:
    """Return the results of both sides that can be held against each other, and note those that are left out."""
    if any(map(partial := gaps.partial_among(side), side)) and not all(map(partial, side)):
        notes.append(gaps.partial_note(side, partial))
        side = [result for result in side if not partial(result)]
    sound = [result for result in baseline if metric.name not in result.not_finite]
    if (problem := gaps.not_finite(baseline, metric)) and not gaps.not_finite(side, metric):
        if not from_history or not change.values(sound, metric):
            raise UsageError(f"The baseline of {side[-1].name} cannot be used: {problem} Give one with finite values.")
        notes += filter(None, [gaps.not_finite_note(baseline, metric)])
    baseline = sound or baseline
    baseline = [result for result in baseline if gaps.lack_the_same_ranks([result, *side])] or baseline
    return trends.level(baseline, side[-1], metric) if from_history else baseline, side


def _undecided(gate: Gate, reason: str) -> Gate:
    return replace(gate, outcome="inconclusive", reason=reason, change=None, low=None, high=None, stages=())


def _gate(baseline: Side, side: Side, metric: Metric, rules: Rules) -> Gate:
    assert metric.better is not None
    own = side[0].kind != "records"
    threshold, least = _BESIDE_THROUGHPUT.get(metric.name if own else "", (rules.thresholds.get("", THRESHOLD), 0))
    threshold = rules.thresholds.get(metric.name, threshold)
    found = change.between(baseline, side, metric, CONFIDENCE, rules.noise)
    known = [change.values(one, metric) for one in (baseline, side)]
    before, after = (sum(values) / len(values) if values else None for values in known)
    gate = Gate(
        name=side[-1].name,
        baseline_name=baseline[-1].name,
        scenario=side[-1].scenario,
        metric=metric.name,
        unit=metric.unit,
        better=metric.better,
        outcome="inconclusive",
        reason=side[-1].error or f"The {'baseline' if before is None else 'run'} has no {metric.name}.",
        value=after,
        baseline=before,
        change=None,
        low=None,
        high=None,
        threshold=threshold,
        interleaved=bool(found and found.interleaved),
        stages=differences.of_stages(baseline, side) if metric.unit != "B" else (),
    )
    if found is None:
        return gate
    if not gaps.lack_the_same_ranks([*baseline, *side]):
        lacks = f"The run lacks {gaps.lacking(side)}, but the baseline lacks {gaps.lacking(baseline)}."
        return _undecided(gate, f"{lacks} Give folders with the runs of all hosts.")
    if found.baseline:
        threshold = max(threshold, least / abs(found.baseline))
        gate = replace(gate, change=found.size, low=found.low, high=found.high, threshold=threshold)
    else:
        threshold = least
    outcome = _outcome(found, metric, threshold)
    hardware = [one for one in differences.of_results(baseline[-1], side[-1]) if one.kind == "machine"]
    if any(one.name != "host" for one in hardware) and not rules.any_machine:
        reason = "The baseline is from another kind of machine. Measure it on this one, or gate with --any-machine."
        return replace(gate, reason=reason)
    return replace(gate, outcome=outcome, reason=_reason(replace(gate, outcome=outcome), found, baseline, side))


def _outcome(found: Change, metric: Metric, threshold: float) -> Outcome:
    if found.low is None or found.high is None:
        return "unchanged" if found.size == 0 else "inconclusive"
    if abs(found.size) >= threshold and (found.low > 0 or found.high < 0):
        return "improved" if (found.size > 0) == (metric.better == "higher") else "regressed"
    worst, least = (-found.low, -found.high) if metric.better == "higher" else (found.high, found.low)
    # A loss that is sure, and may well pass the threshold, is not "unchanged".
    return (
        "unchanged" if abs(found.size) <= threshold and worst <= threshold * (1 if least > 0 else 2) else "inconclusive"
    )


def _reason(gate: Gate, found: Change, baseline: Side, side: Side) -> str:
    titles = {FIRST_BATCH.name: "First-batch time", PEAK_MEMORY.name: "Peak memory"}
    title = (
        "Throughput" if gate.metric in [metric.name for metric in THROUGHPUTS] else titles.get(gate.metric, gate.metric)
    )
    ends = " to ".join(units.quantity(value, gate.unit) for value in (gate.baseline, gate.value))
    interval = f" ({units.change(gate.low)} to {units.change(gate.high)})" if gate.low is not None else ""
    plain = plain_change(gate)
    link = ":" if plain is None else f": {units.change(plain)}. Allowing for the machine's noise, it is"
    said = f"{title} went from {ends}" + (
        "." if gate.change is None else f"{link} {units.change(gate.change)}{interval}."
    )
    if gate.outcome == "regressed" and (grown := next((s for s in gate.stages if s.change > 0), None)):
        return f"{said} The stage that grew most is {grown.name}{f' ({grown.location})' if grown.location else ''}."
    if gate.outcome == "regressed" and gate.metric == PEAK_MEMORY.name and side[0].kind == "benchmark":
        return f"{said} Most of that came {differences.where_memory_grew(baseline, side)}."
    if gate.outcome != "inconclusive":
        return said
    if found.low is None:
        return f"{said} One value a side cannot show the noise. Give more, or state it with --noise (0 if exact)."
    advice = "Add repeats" if found.interleaved or side[0].kind == "records" else "Measure both in one `unstall bench`"
    return f"{said} That is too uncertain to call. {advice}."


def _harm(gate: Gate) -> float:
    return (gate.change or 0) * (-1 if gate.better == "higher" else 1)


def _urgency(gate: Gate, rules: Rules) -> tuple[int, float]:
    """A regression, then a doubt that matters, then a gain."""
    harm = _harm(gate)
    secondary = gate.metric in _BESIDE_THROUGHPUT and not rules.metrics
    if gate.outcome == "regressed":
        return int(secondary), -harm
    if gate.outcome == "inconclusive":
        return (6 if secondary and harm < 2 * gate.threshold else 2), secondary
    return (3 + secondary, harm) if gate.outcome == "improved" else (5, secondary)
