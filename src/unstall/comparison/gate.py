"""Decide whether results are worse than their baselines."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from unstall.common import units
from unstall.common.errors import UsageError
from unstall.comparison import differences, missing, selection
from unstall.comparison.baselines import Match, keep_comparable, match_baselines
from unstall.comparison.change import Change, estimate_change, is_same_measurement
from unstall.comparison.result import Check, Difference, Gate, Outcome
from unstall.runfile.results import FIRST_BATCH, PEAK_MEMORY, THROUGHPUTS, MeasuredResult, Metric

CONFIDENCE = 0.99
DEFAULT_THRESHOLD = 0.05
NOTABLE_ADJUSTMENT = 0.01  # an estimate that is this far from the change of the means is shown beside it
_PRECISE_MARGIN = 0.05  # on a logarithmic scale; more rounds are not worth a narrower interval
_MAX_STAGE_DOUBT = 0.25  # as a fraction of the whole change; with more, sampling noise could put the wrong stage first


class _Threshold(NamedTuple):
    fraction: float
    amount: float = 0
    """No change below this counts, in the metric's own unit."""


# These are gated beside throughput. They move more by themselves, so they get looser thresholds.
_SECONDARY_THRESHOLDS = {FIRST_BATCH.name: _Threshold(0.25, 0.02), PEAK_MEMORY.name: _Threshold(0.1, 16 << 20)}
_TITLES = {
    FIRST_BATCH.name: "First-batch time",
    PEAK_MEMORY.name: "Peak memory",
    **{metric.name: "Throughput" for metric in THROUGHPUTS},
}


@dataclass(frozen=True, kw_only=True)
class GateRules:
    """The options of `check`."""

    metrics: Sequence[Metric] = ()
    thresholds: Mapping[str, float] = field(default_factory=dict)
    """Fractions by metric name. The one under "" is for throughput and the user's own metrics."""
    noise: float | None = None
    any_machine: bool = False


def check_results(
    results: Sequence[MeasuredResult], baselines: Sequence[MeasuredResult], rules: GateRules, *, from_history: bool
) -> Check:
    """Gate each metric of each result against its baseline. The worst gate decides the outcome."""
    candidates = selection.group_results(results)
    matches = match_baselines(candidates, selection.group_results(baselines), from_history=from_history)
    matched_keys = {match.candidate[0].key for match in matches}
    unmatched = [group for group in candidates if group[0].key not in matched_keys]
    planned = _plan_gates(matches, rules)
    notes = [f"{group[0].name} has no baseline, and was not checked." for group in unmatched]
    errors = [f"{group[-1].name}: {group[-1].error}" for group in candidates if group[-1].error]
    gates: list[Gate] = []
    all_differences: list[Difference] = []
    for whole_match, metric in planned:
        match, left_out = keep_comparable(whole_match, metric, from_history=from_history)
        notes += left_out
        gate = _build_gate(match, metric, rules)
        if problem := missing.describe_non_finite(match.candidate, metric):
            gate = replace(_without_verdict(gate, problem), outcome="regressed", value=None)
        elif problem := missing.describe_lost_values(*match, metric, requested=bool(rules.metrics)):
            gate = _without_verdict(gate, problem)
            errors.append(f"{gate.name}: {problem}")
        else:
            notes += (note for group in match for note in missing.blank_value_notes(group, metric))
        gates.append(gate)
        all_differences += differences.find_differences(match.baseline[-1], match.candidate[-1])
    for group in unmatched:
        problems = (missing.describe_non_finite(group, metric) for _, metric in planned)
        errors += [f"{group[-1].name}: {problem}" for problem in problems if problem]
    gates = [gate for gate in gates if _has_evidence(gate)] or gates
    deciding = min(gates, key=lambda gate: _urgency(gate, rules))
    machine_parts = dict.fromkeys(difference.name for difference in all_differences if difference.kind == "machine")
    if machine_parts:
        notes.append(f"The baseline is from another machine, which differs in: {', '.join(machine_parts)}.")
    return Check(
        outcome=deciding.outcome,
        reason=f"{deciding.name}: {deciding.reason}" if len(matches) > 1 else deciding.reason,
        metric=deciding.metric,
        change=deciding.change,
        low=deciding.low,
        high=deciding.high,
        stages=deciding.stages,
        other_machine=bool(machine_parts),
        error=errors[0] if errors else None,
        gates=tuple(gates),
        differences=tuple(dict.fromkeys(all_differences)),
        notes=tuple(dict.fromkeys([*notes, *_notes_on_inputs(matches)])),
    )


def is_conclusive(results: Sequence[MeasuredResult]) -> bool:
    """Return whether each result of a benchmark compares so clearly with the first that more rounds add nothing."""
    measured = [result for result in results if result.observations]
    return all(_is_match_conclusive(Match([measured[0]], [result])) for result in measured[1:])


def change_of_means(gate: Gate) -> float | None:
    """Return the plain change of the two means, if it differs notably from the gate's noise-adjusted estimate."""
    if gate.change is None or gate.value is None or not gate.baseline:
        return None
    plain = (gate.value - gate.baseline) / abs(gate.baseline)
    return None if abs(plain - gate.change) < NOTABLE_ADJUSTMENT else plain


def _is_match_conclusive(match: Match) -> bool:
    speed, *secondary = (_build_gate(match, metric, GateRules()) for metric in _default_metrics(match))
    if any(gate.outcome == "inconclusive" and _loss(gate) > 2 * gate.threshold for gate in secondary):
        return False
    if speed.change is None or speed.low is None or speed.high is None:
        return True
    size = abs(math.log1p(speed.change))
    margin = (math.log1p(speed.high) - math.log1p(speed.low)) / 2
    if speed.outcome == "inconclusive" or margin > max(_PRECISE_MARGIN, size / 2):
        return False
    return speed.outcome == "unchanged" or differences.widest_stage_margin(*match) <= _MAX_STAGE_DOUBT * size


def _plan_gates(matches: Sequence[Match], rules: GateRules) -> list[tuple[Match, Metric]]:
    """List the metrics to gate for each match. Raise UsageError for a threshold that belongs to none of them."""
    groups = [group for match in matches for group in match]
    requested = selection.select_metrics(rules.metrics, groups) if rules.metrics else None
    planned = [(match, metric) for match in matches for metric in requested or _default_metrics(match)]
    gated = [metric.name for _, metric in planned]
    if unknown := rules.thresholds.keys() - {"", *gated}:
        raise UsageError(
            f"There is a threshold for {min(unknown)}, which is not gated. These are: {selection.list_names(gated)}."
        )
    return planned


def _default_metrics(match: Match) -> list[Metric]:
    kinds = {group[-1].kind for group in match}
    metrics = selection.select_metrics((), match)
    if "records" in kinds:
        return metrics
    # A run's memory is that of the whole program, and a benchmark's only that of the loader.
    return [*metrics, FIRST_BATCH, PEAK_MEMORY] if len(kinds) == 1 else [*metrics, FIRST_BATCH]


def _notes_on_inputs(matches: Sequence[Match]) -> Iterator[str]:
    for baseline, candidate in matches:
        if candidate[0].kind != "records" and candidate[0].observations and is_same_measurement(baseline, candidate):
            yield f"{candidate[0].name} was held against itself, which always passes. Give --against another run."
    for baseline, candidate in matches:
        yield from (f"{candidate[-1].name}: {note}" for note in candidate[-1].notes)
        yield from (f"{baseline[-1].name} (baseline): {note}" for note in baseline[-1].notes)
    yield from selection.masked_value_notes(result for match in matches for group in match for result in group)


def _choose_threshold(metric: Metric, rules: GateRules, *, is_built_in: bool) -> _Threshold:
    threshold = _Threshold(rules.thresholds.get("", DEFAULT_THRESHOLD))
    if is_built_in:
        threshold = _SECONDARY_THRESHOLDS.get(metric.name, threshold)
    return _Threshold(rules.thresholds.get(metric.name, threshold.fraction), threshold.amount)


def _build_gate(match: Match, metric: Metric, rules: GateRules) -> Gate:
    assert metric.better is not None
    baseline, candidate = match
    threshold = _choose_threshold(metric, rules, is_built_in=candidate[0].kind != "records")
    change = estimate_change(baseline, candidate, metric, CONFIDENCE, rules.noise)
    samples = (selection.metric_values(group, metric) for group in match)
    before, after = (sum(values) / len(values) if values else None for values in samples)
    gate = Gate(
        name=candidate[-1].name,
        baseline_name=baseline[-1].name,
        scenario=candidate[-1].scenario,
        metric=metric.name,
        unit=metric.unit,
        better=metric.better,
        outcome="inconclusive",
        reason=candidate[-1].error or f"The {'baseline' if before is None else 'run'} has no {metric.name}.",
        value=after,
        baseline=before,
        change=None,
        low=None,
        high=None,
        threshold=threshold.fraction,
        interleaved=bool(change and change.interleaved),
        stages=differences.find_stage_changes(baseline, candidate) if metric.unit != "B" else (),
    )
    if change is None:
        return gate
    if not missing.cover_same_ranks([*baseline, *candidate]):
        theirs, ours = map(missing.list_missing_ranks, match)
        reason = f"The run lacks {ours}, but the baseline lacks {theirs}. Give folders with the runs of all hosts."
        return _without_verdict(gate, reason)
    limit = threshold.amount  # from a baseline of 0, the change is a plain difference
    if change.baseline:
        limit = max(threshold.fraction, threshold.amount / abs(change.baseline))
        gate = replace(gate, change=change.size, low=change.low, high=change.high, threshold=limit)
    if not rules.any_machine and _is_other_hardware(baseline[-1], candidate[-1]):
        reason = "The baseline is from another kind of machine. Measure it on this one, or gate with --any-machine."
        return replace(gate, reason=reason)
    gate = replace(gate, outcome=_judge_change(change, metric, limit))
    return replace(gate, reason=" ".join(filter(None, [_describe_change(gate), _explain_outcome(gate, change, match)])))


def _is_other_hardware(baseline: MeasuredResult, candidate: MeasuredResult) -> bool:
    changed = differences.find_differences(baseline, candidate)
    return any(difference.kind == "machine" and difference.name != "host" for difference in changed)


def _without_verdict(gate: Gate, reason: str) -> Gate:
    return replace(gate, outcome="inconclusive", reason=reason, change=None, low=None, high=None, stages=())


def _judge_change(change: Change, metric: Metric, threshold: float) -> Outcome:
    if change.low is None or change.high is None:
        return "unchanged" if change.size == 0 else "inconclusive"
    higher_is_better = metric.better == "higher"
    if abs(change.size) >= threshold and (change.low > 0 or change.high < 0):
        return "improved" if (change.size > 0) == higher_is_better else "regressed"
    largest_loss, smallest_loss = (-change.low, -change.high) if higher_is_better else (change.high, change.low)
    # A loss that is sure, and may well pass the threshold, is not "unchanged".
    tolerated_loss = threshold if smallest_loss > 0 else 2 * threshold
    return "unchanged" if abs(change.size) <= threshold and largest_loss <= tolerated_loss else "inconclusive"


def _describe_change(gate: Gate) -> str:
    before, after = units.quantity(gate.baseline, gate.unit), units.quantity(gate.value, gate.unit)
    sentence = f"{_TITLES.get(gate.metric, gate.metric)} went from {before} to {after}"
    if gate.change is None:
        return f"{sentence}."
    estimate = units.change(gate.change)
    if gate.low is not None:
        estimate += f" ({units.change(gate.low)} to {units.change(gate.high)})"
    if (plain := change_of_means(gate)) is None:
        return f"{sentence}: {estimate}."
    return f"{sentence}: {units.change(plain)}. Allowing for the machine's noise, it is {estimate}."


def _explain_outcome(gate: Gate, change: Change, match: Match) -> str | None:
    """Name the likely cause of a regression, or say what would settle an inconclusive gate."""
    kind = match.candidate[0].kind
    if gate.outcome == "regressed":
        if stage := next((stage for stage in gate.stages if stage.change > 0), None):
            location = f" ({stage.location})" if stage.location else ""
            return f"The stage that grew most is {stage.name}{location}."
        if gate.metric == PEAK_MEMORY.name and kind == "benchmark":
            return f"Most of that came {differences.describe_memory_growth(*match)}."
    if gate.outcome != "inconclusive":
        return None
    if change.low is None:
        return "One value a side cannot show the noise. Give more, or state it with --noise (0 if exact)."
    advice = "Add repeats" if change.interleaved or kind == "records" else "Measure both in one `unstall bench`"
    return f"That is too uncertain to call. {advice}."


def _has_evidence(gate: Gate) -> bool:
    return gate.value is not None or gate.baseline is not None or gate.outcome == "regressed"


def _loss(gate: Gate) -> float:
    """Return the change with the sign that makes a worse result positive."""
    return -(gate.change or 0) if gate.better == "higher" else gate.change or 0


def _urgency(gate: Gate, rules: GateRules) -> tuple[int, bool, float]:
    """Return a key that sorts regressions first, then doubts that matter, gains, no change, and minor doubts."""
    loss = _loss(gate)
    secondary = gate.metric in _SECONDARY_THRESHOLDS and not rules.metrics
    if gate.outcome == "regressed":
        return 0, secondary, -loss
    if gate.outcome == "improved":
        return 2, secondary, loss
    if gate.outcome == "unchanged":
        return 3, secondary, 0
    is_minor = secondary and loss < 2 * gate.threshold
    return 4 if is_minor else 1, secondary, 0
