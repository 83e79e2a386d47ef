"""How much one metric changed from one side to the other, and how sure that is."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import NamedTuple

from unstall.comparison import statistics
from unstall.comparison.result import FIRST_BATCH, Metric, Observation, Result

Side = Sequence[Result]
"""The results for one thing, a sitting each."""

_TIMED_UNITS = ("s", "samples/s", "batches/s")
# Margins are logarithms, so for small ones, fractions.
_LEAST_MARGIN = 0.005
_BETWEEN_SITTINGS = 0.03
_LONE_RUN, _UNKNOWN_SPEED = 0.15, 0.7  # a shared core can run at half its speed
_SITTINGS_TO_TRUST, _FREEDOM_TO_TELL = 10, 3
_OWN_DOING, _ALIKE = 0.999, 0.2


class Change(NamedTuple):
    """`size` and its bounds are fractions of the baseline, or plain differences if that is 0."""

    baseline: float
    value: float
    size: float
    low: float | None
    high: float | None
    interleaved: bool


def values(side: Side, metric: Metric) -> list[float]:
    """One for each observation that has the metric."""
    return [one.values[metric.name] for one in _having(side, metric)]


def pairs(baseline: Side, side: Side) -> list[tuple[Observation, Observation]]:
    """The observations that were made in the same round of one benchmark."""
    rounds = {(r.sitting, o.repeat): o for r in baseline for o in r.observations if r.kind == "benchmark"}
    return [(rounds[r.sitting, o.repeat], o) for r in side for o in r.observations if (r.sitting, o.repeat) in rounds]


def is_same(baseline: Side, side: Side) -> bool:
    """Whether both are one and the same measurement."""
    before, after = ([result.observations for result in one] for one in (baseline, side))
    return baseline[0].sitting == side[0].sitting and before == after


def between(baseline: Side, side: Side, metric: Metric, confidence: float, noise: float | None = None) -> Change | None:
    """None if a side lacks the metric. `noise` is how far apart the user expects runs of the same code to be."""
    before, after = values(baseline, metric), values(side, metric)
    if not before or not after:
        return None
    # Near 0, a logarithm would make a little noise look like a lot.
    base, positive = fmean(before), min(*before, *after) > 0 and metric.unit != "B" and metric.name != FIRST_BATCH.name
    scale: Callable[[float], float] = math.log if positive else lambda value: value / (abs(base) or 1)
    paired = [pair for pair in pairs(baseline, side) if all(metric.name in one.values for one in pair)]
    if is_same(baseline, side):
        return Change(base, base, 0, 0, 0, False) if len(before) > 1 or baseline[0].kind != "records" else _bare(base)
    bounds: tuple[float, float] | None
    if len(paired) > 1:
        size, margin = paired_difference(
            paired, lambda one: scale(one.values[metric.name]), confidence, timed=metric.unit in _TIMED_UNITS
        )
        bounds = (size - max(margin, _LEAST_MARGIN), size + max(margin, _LEAST_MARGIN))
    else:
        size = scale(fmean(after)) - scale(base)
        margins = _unpaired(baseline, side, metric, scale, confidence, noise)
        bounds = margins and (size - margins[0], size + margins[1])
    back: Callable[[float], float] = (lambda log: math.expm1(min(max(log, -30), 100))) if positive else float
    low, high = map(back, bounds) if bounds else (None, None)
    low = max(low, -1) if low is not None and min(*before, *after) >= 0 and base else low
    return Change(base, fmean(after), back(size), low, high, len(paired) > 1)


def _bare(value: float) -> Change:
    return Change(value, value, 0, None, None, False)


def _having(side: Side, metric: Metric) -> list[Observation]:
    return [one for result in side for one in result.observations if metric.name in one.values]


def paired_difference(
    paired: Sequence[tuple[Observation, Observation]],
    figure: Callable[[Observation], float],
    confidence: float,
    *,
    timed: bool = True,
) -> statistics.Estimate:
    """The narrowest of three: plain, without the outlying rounds, and at equal speed of the cores."""
    differences = [figure(second) - figure(first) for first, second in paired]
    estimates = [statistics.one_sample(differences, confidence, trimmed=trimmed) for trimmed in (False, True)]
    sides = list(zip(*paired, strict=True))
    before, after = ([(math.log(one.core_speed), figure(one)) for one in side if one.core_speed] for side in sides)
    on_cpu = [fmean(one.cpu_share or 0 for one in side) for side in sides]
    # A side that keeps more cores busy slows them down itself, and that is part of the difference.
    alike = sides[0][0].workers == sides[1][0].workers and abs(on_cpu[1] - on_cpu[0]) < _ALIKE
    if timed and alike and len(before) == len(after) == len(paired):
        apart = statistics.one_sample([b[0] - a[0] for a, b in zip(before, after, strict=True)], _OWN_DOING)
        # A neighbour's load can fall in step with the rounds, so a difference that it would explain is in doubt.
        estimates = [one._replace(margin=one.margin + min(on_cpu) * abs(apart.value)) for one in estimates]
        if abs(apart.value) <= apart.margin:
            estimates += filter(None, [statistics.adjusted(before, after, confidence)])
    return min(estimates, key=lambda estimate: estimate.margin)


def _unpaired(
    baseline: Side, side: Side, metric: Metric, scale: Callable[[float], float], confidence: float, noise: float | None
) -> tuple[float, float] | None:
    """The margins below and above. Repeats in one sitting share the machine's mood, so they understate the noise."""
    sittings = [[list(map(scale, v)) for r in one if (v := values([r], metric))] for one in (baseline, side)]
    before, after = ([value for sitting in one for value in sitting] for one in sittings)
    margin = statistics.two_samples(before, after, confidence)
    means = [[fmean(sitting) for sitting in one] for one in sittings]
    if (freedom := len(means[0]) + len(means[1]) - 2) >= _FREEDOM_TO_TELL:
        variance = sum(map(statistics.squares, means)) / freedom * sum(1 / len(one) for one in means)
        margin = max(margin or 0, statistics.t_value(confidence, freedom) * math.sqrt(variance))
    if noise is not None:
        margin = max(margin or 0, math.log1p(noise))
    elif "records" not in (baseline[0].kind, side[0].kind):
        below, above = _drift(_having(baseline, metric), _having(side, metric), metric, freedom)
        below, above = (below, above) if scale is math.log else (math.expm1(below), -math.expm1(-above))
        return (margin or 0) + below, (margin or 0) + above
    return None if margin is None else (margin, margin)


def _drift(before: list[Observation], after: list[Observation], metric: Metric, freedom: int) -> tuple[float, float]:
    """What the machine may have added between the sittings."""
    doubt = max(1 - freedom / _SITTINGS_TO_TRUST, 0)
    usual = max(_BETWEEN_SITTINGS * doubt, _LEAST_MARGIN)
    if metric.unit not in _TIMED_UNITS:
        return usual, usual
    on_cpu = min(fmean([1 if one.cpu_share is None else one.cpu_share for one in some]) for some in (before, after))
    on_cpu = 1 if metric.unit == "s" else on_cpu  # a first batch or a build is not what the stages describe
    speeds = [
        [one.core_speed * max(1 - one.crowded, 0.01) for one in some if one.core_speed] for some in (before, after)
    ]
    if not all(speeds):
        return (usual + _UNKNOWN_SPEED * on_cpu * doubt,) * 2
    if min(len(before), len(after)) < 2:
        usual += _LONE_RUN * on_cpu * doubt
    # A slower machine may explain a worse result, and a faster one a better.
    slower = on_cpu * math.log(fmean(speeds[0]) / fmean(speeds[1]))
    lowered = slower if metric.better == "higher" else -slower
    return usual + max(-lowered, 0), usual + max(lowered, 0)
