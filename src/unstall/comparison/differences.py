"""Find what may explain a change: other settings, versions or machines, and the stages whose cost moved."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean

from unstall.common import intervals
from unstall.comparison.change import RoundPair, estimate_paired_difference, pair_by_round
from unstall.comparison.result import Difference, DifferenceKind, StageChange
from unstall.comparison.selection import ResultGroup, metric_values
from unstall.runfile.results import DATASET_MEMORY, LOADER_MEMORY, PEAK_MEMORY, MeasuredResult, Metric, ProcessFigures
from unstall.runfile.trial import Setting

_MIN_STAGE_CHANGE = 0.02  # as a fraction of all the stages' time; sampling moves a stage by about this much
_STAGE_CONFIDENCE = 0.8  # the stages only explain a change, so they need less certainty than a gate
_TOTAL_CONFIDENCE = 0.9  # serves only to pick the narrowest estimate of the change of all stages together
_COMMIT_DIGITS = 12


def find_differences(baseline: MeasuredResult, candidate: MeasuredResult) -> tuple[Difference, ...]:
    """List the settings, versions and parts of the machine that differ.

    A library that only one side imported does not count, and neither does a setting that only one factory has.
    """
    other_factory = baseline.settings.get("factory") != candidate.settings.get("factory")
    commits = ({"commit": result.commit[:_COMMIT_DIGITS]} if result.commit else {} for result in (baseline, candidate))
    differences = [
        *_compare("setting", baseline.settings, candidate.settings, shared_only=other_factory),
        *_compare("version", *commits),
        *_compare("version", baseline.versions, candidate.versions, shared_only=True),
    ]
    if baseline.machine and candidate.machine:
        differences += _compare("machine", baseline.machine, candidate.machine)
    return tuple(differences)


def _compare(
    kind: DifferenceKind, before: Mapping[str, Setting], after: Mapping[str, Setting], *, shared_only: bool = False
) -> Iterator[Difference]:
    for name in [name for name in before if name in after] if shared_only else {**before, **after}:
        if before.get(name) != after.get(name):
            yield Difference(kind=kind, name=name, baseline=before.get(name), value=after.get(name))


def find_stage_changes(baseline: ResultGroup, candidate: ResultGroup) -> tuple[StageChange, ...]:
    """List the stages whose cost per sample moved by more than the noise, with the largest change first."""
    before, after = (
        [figures for result in group for figures in result.observations if figures.stage_costs]
        for group in (baseline, candidate)
    )
    if not before or not after:
        return ()
    pairs = _pairs_with_stages(baseline, candidate)
    baseline_total = fmean(map(_total_seconds, before))
    total_ratio = _total_ratio(pairs) if len(pairs) > 1 else None
    stages = {name: cost for figures in (*before, *after) for name, cost in figures.stage_costs.items()}
    changes = []
    for name, stage in stages.items():
        old, new = ([_stage_seconds(figures, name) for figures in side] for side in (before, after))
        if total_ratio is not None:
            # Interleaving tells the change of the total closely, so the stack samples only have to split it.
            old_share = fmean(_stage_share(pair.baseline, name) for pair in pairs)
            new_share = fmean(_stage_share(pair.candidate, name) for pair in pairs)
            change, margin = new_share * total_ratio - old_share, _share_margin(pairs, name)
        else:
            change = (fmean(new) - fmean(old)) / baseline_total
            margin = (intervals.difference_margin(old, new, _STAGE_CONFIDENCE) or 0) / baseline_total
        if abs(change) >= max(_MIN_STAGE_CHANGE, margin):
            changes.append(
                StageChange(
                    name=name,
                    function=stage.function,
                    location=stage.location,
                    baseline_seconds=fmean(old),
                    seconds=max(fmean(old) + change * baseline_total, 0) if any(new) else 0,
                    change=change,
                )
            )
    return tuple(sorted(changes, key=lambda stage: -abs(stage.change)))


def widest_stage_margin(baseline: ResultGroup, candidate: ResultGroup) -> float:
    """Return the largest uncertainty of any stage's change between interleaved sides, as a fraction of all stages."""
    pairs = _pairs_with_stages(baseline, candidate)
    if len(pairs) < 2:
        return 0
    names = {name for pair in pairs for figures in pair for name in figures.stage_costs}
    return max(_share_margin(pairs, name) for name in names)


def describe_memory_growth(baseline: ResultGroup, candidate: ResultGroup) -> str:
    """Say in which phase of a benchmark the peak memory grew most, as in "while iterating"."""

    def growth(metric: Metric) -> float:
        return fmean(metric_values(candidate, metric) or [0]) - fmean(metric_values(baseline, metric) or [0])

    phases = {
        "while the dataset was built": growth(DATASET_MEMORY),
        "while the loader was built": growth(LOADER_MEMORY),
    }
    phases["while iterating"] = growth(PEAK_MEMORY) - sum(phases.values())
    return max(phases, key=phases.__getitem__)


def _pairs_with_stages(baseline: ResultGroup, candidate: ResultGroup) -> list[RoundPair]:
    return [pair for pair in pair_by_round(baseline, candidate) if all(figures.stage_costs for figures in pair)]


def _total_ratio(pairs: Sequence[RoundPair]) -> float:
    """Return the candidate's time in all stages divided by the baseline's."""
    estimate = estimate_paired_difference(pairs, lambda figures: math.log(_total_seconds(figures)), _TOTAL_CONFIDENCE)
    return math.exp(estimate.value)


def _share_margin(pairs: Sequence[RoundPair], stage: str) -> float:
    changes = [_stage_share(pair.candidate, stage) - _stage_share(pair.baseline, stage) for pair in pairs]
    return intervals.estimate_mean(changes, _STAGE_CONFIDENCE).margin


def _stage_share(figures: ProcessFigures, stage: str) -> float:
    return _stage_seconds(figures, stage) / _total_seconds(figures)


def _stage_seconds(figures: ProcessFigures, stage: str) -> float:
    return figures.stage_costs[stage].seconds if stage in figures.stage_costs else 0


def _total_seconds(figures: ProcessFigures) -> float:
    return sum(cost.seconds for cost in figures.stage_costs.values()) or 1
