"""What else differs between two sides: settings, versions, the machine, and the stages."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from statistics import fmean
from typing import Literal

from unstall.comparison import change, statistics
from unstall.comparison.change import Side
from unstall.comparison.result import (
    DATASET_MEMORY,
    LOADER_MEMORY,
    PEAK_MEMORY,
    Difference,
    Metric,
    Observation,
    Result,
    StageChange,
)
from unstall.runfile.trial import Setting

_MOVED = 0.02  # of all the stages' time
_STAGE_CONFIDENCE = 0.8


def of_results(baseline: Result, result: Result) -> tuple[Difference, ...]:
    """A library that only one side imported is no difference, and nor is a setting that only one factory has."""
    versions = _shared(baseline.versions, result.versions)
    settings = (baseline.settings, result.settings)
    if baseline.settings.get("factory") != result.settings.get("factory"):
        settings = _shared(*settings)
    commits: list[dict[str, Setting]] = [
        {"commit": one.commit[:12]} if one.commit else {} for one in (baseline, result)
    ]
    machines = (baseline.machine, result.machine) if baseline.machine and result.machine else ({}, {})
    return (
        *_differing("setting", *settings),
        *_differing("version", commits[0] | versions[0], commits[1] | versions[1]),
        *_differing("machine", *machines),
    )


def _shared(
    first: Mapping[str, Setting], second: Mapping[str, Setting]
) -> tuple[dict[str, Setting], dict[str, Setting]]:
    names = [name for name in first if name in second]
    return {name: first[name] for name in names}, {name: second[name] for name in names}


def _differing(
    kind: Literal["setting", "version", "machine"], before: Mapping[str, Setting], after: Mapping[str, Setting]
) -> Iterator[Difference]:
    for name in {**before, **after}:
        if before.get(name) != after.get(name):
            yield Difference(kind=kind, name=name, baseline=before.get(name), value=after.get(name))


def of_stages(baseline: Side, side: Side) -> tuple[StageChange, ...]:
    """Those that moved, largest first."""
    before, after = ([one for result in some for one in result.observations if one.costs] for some in (baseline, side))
    if not before or not after:
        return ()
    paired = [(first, second) for first, second in change.pairs(baseline, side) if first.costs and second.costs]
    whole = fmean(map(_total, before))
    places = {name: cost for one in (*before, *after) for name, cost in one.costs.items()}
    growth = (
        math.exp(change.paired_difference(paired, lambda one: math.log(_total(one)), 0.9).value)
        if len(paired) > 1
        else 1
    )
    moved = []
    for name, place in places.items():
        old, new = ([_seconds(one, name) for one in some] for some in (before, after))
        if len(paired) > 1:
            # The whole's change is known closely, and the samples only split it.
            shares = [fmean(_seconds(one, name) / _total(one) for one in some) for some in zip(*paired, strict=True)]
            gain, margin = shares[1] * growth - shares[0], _share_margin(paired, name)
        else:
            gain = (fmean(new) - fmean(old)) / whole
            margin = (statistics.two_samples(old, new, _STAGE_CONFIDENCE) or 0) / whole
        if abs(gain) >= max(_MOVED, margin):
            moved.append(
                StageChange(
                    name=name,
                    function=place.function,
                    location=place.location,
                    baseline_seconds=fmean(old),
                    seconds=max(fmean(old) + gain * whole, 0) if any(new) else 0,
                    change=gain,
                )
            )
    return tuple(sorted(moved, key=lambda stage: -abs(stage.change)))


def stage_doubt(baseline: Side, side: Side) -> float:
    """The widest margin of a stage's change between interleaved sides, as a part of all the stages' time."""
    paired = [(first, second) for first, second in change.pairs(baseline, side) if first.costs and second.costs]
    names = {name for pair in paired for one in pair for name in one.costs}
    return max(_share_margin(paired, name) for name in names) if len(paired) > 1 else 0


def _share_margin(paired: list[tuple[Observation, Observation]], stage: str) -> float:
    gains = [
        _seconds(second, stage) / _total(second) - _seconds(first, stage) / _total(first) for first, second in paired
    ]
    return statistics.one_sample(gains, _STAGE_CONFIDENCE).margin


def where_memory_grew(baseline: Side, side: Side) -> str:
    """In words."""

    def gain(metric: Metric) -> float:
        return fmean(change.values(side, metric) or [0]) - fmean(change.values(baseline, metric) or [0])

    gains = {"while the dataset was built": gain(DATASET_MEMORY), "while the loader was built": gain(LOADER_MEMORY)}
    gains["while iterating"] = gain(PEAK_MEMORY) - sum(gains.values())
    return max(gains, key=gains.__getitem__)


def _seconds(observation: Observation, stage: str) -> float:
    return observation.costs[stage].seconds if stage in observation.costs else 0


def _total(observation: Observation) -> float:
    return sum(cost.seconds for cost in observation.costs.values()) or 1
