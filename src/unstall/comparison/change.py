"""Estimate how much a metric changed from a baseline to a candidate, and how sure that is.

Margins are on a logarithmic scale, where a small margin is about the same as a fraction.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import NamedTuple

from unstall.common import intervals
from unstall.common.intervals import Estimate
from unstall.comparison.selection import ResultGroup, metric_values, observations_with
from unstall.runfile.results import FIRST_BATCH, Metric, ProcessFigures

_TIMED_UNITS = ("s", "samples/s", "batches/s")
_MIN_MARGIN = 0.005  # two processes differ by this much however steady their rounds look
_SESSION_DRIFT = 0.03  # how far a machine drifts between sessions at the same core speed
_SINGLE_RUN_DRIFT = 0.15  # added for CPU-bound time when a side has one process, and so no spread of its own
_UNKNOWN_SPEED_DRIFT = 0.7  # about log(2), since a shared core can run at half its speed
_MIN_SESSION_FREEDOM = 3  # with fewer degrees of freedom, the scatter between sessions says too little
_TRUSTED_SESSION_FREEDOM = 10  # with this many, that scatter replaces the assumed drift
_SPEED_GAP_CONFIDENCE = 0.999  # a gap in core speed that is this sure was caused by the code under test
_SIMILAR_CPU_SHARE = 0.2  # sides that differ by more load the cores differently
_MIN_CORE_SHARE = 0.01  # keeps the logarithm of a starved process finite
_MIN_LOG_CHANGE, _MAX_LOG_CHANGE = -30, 100  # keep a change finite and above -100%


class Change(NamedTuple):
    """The means of both sides, and the change with its interval.

    `size`, `low` and `high` are fractions of the baseline, or plain differences if the baseline is 0.
    """

    baseline: float
    value: float
    size: float
    low: float | None
    high: float | None
    interleaved: bool


class RoundPair(NamedTuple):
    """The observations of both sides from the same round of one benchmark."""

    baseline: ProcessFigures
    candidate: ProcessFigures


class _Margins(NamedTuple):
    below: float
    above: float


def pair_by_round(baseline: ResultGroup, candidate: ResultGroup) -> list[RoundPair]:
    """Pair the observations that were made in the same round of one benchmark."""
    baseline_rounds = {
        (result.session_id, figures.repeat): figures
        for result in baseline
        if result.kind == "benchmark"
        for figures in result.observations
    }
    return [
        RoundPair(partner, figures)
        for result in candidate
        for figures in result.observations
        if (partner := baseline_rounds.get((result.session_id, figures.repeat))) is not None
    ]


def is_same_measurement(baseline: ResultGroup, candidate: ResultGroup) -> bool:
    """Return whether a result is being compared with itself."""
    before, after = ([result.observations for result in group] for group in (baseline, candidate))
    return baseline[0].session_id == candidate[0].session_id and before == after


def estimate_change(
    baseline: ResultGroup, candidate: ResultGroup, metric: Metric, confidence: float, noise: float | None = None
) -> Change | None:
    """Estimate the change of a metric, or return None if a side lacks it.

    `noise` is the fraction by which the user expects runs of the same code to differ.
    """
    before, after = metric_values(baseline, metric), metric_values(candidate, metric)
    if not before or not after:
        return None
    base = fmean(before)
    if is_same_measurement(baseline, candidate):
        bound = None if len(before) == 1 and baseline[0].kind == "records" else 0
        return Change(base, base, 0, bound, bound, interleaved=False)
    # Memory and first-batch time can be near 0, where a logarithm would make a little noise look like a lot.
    logarithmic = min(*before, *after) > 0 and metric.unit != "B" and metric.name != FIRST_BATCH.name

    def scale(value: float) -> float:
        return math.log(value) if logarithmic else value / (abs(base) or 1)

    def to_fraction(change: float) -> float:
        return math.expm1(min(max(change, _MIN_LOG_CHANGE), _MAX_LOG_CHANGE)) if logarithmic else change

    pairs = [pair for pair in pair_by_round(baseline, candidate) if all(metric.name in side.values for side in pair)]
    interleaved = len(pairs) > 1
    margins: _Margins | None
    if interleaved:
        size, margin = estimate_paired_difference(
            pairs, lambda figures: scale(figures.values[metric.name]), confidence, timed=metric.unit in _TIMED_UNITS
        )
        margins = _Margins(max(margin, _MIN_MARGIN), max(margin, _MIN_MARGIN))
    else:
        size = scale(fmean(after)) - scale(base)
        scatter, freedom = _unpaired_scatter(baseline, candidate, metric, scale, confidence)
        if noise is not None:
            scatter = max(scatter or 0, math.log1p(noise))
        margins = None if scatter is None else _Margins(scatter, scatter)
        if noise is None and "records" not in (baseline[0].kind, candidate[0].kind):
            drift = _machine_drift(baseline, candidate, metric, freedom)
            drift = drift if logarithmic else _Margins(math.expm1(drift.below), -math.expm1(-drift.above))
            margins = _Margins((scatter or 0) + drift.below, (scatter or 0) + drift.above)
    if margins is None:
        return Change(base, fmean(after), to_fraction(size), None, None, interleaved)
    low, high = to_fraction(size - margins.below), to_fraction(size + margins.above)
    if base and min(*before, *after) >= 0:
        low = max(low, -1)
    return Change(base, fmean(after), to_fraction(size), low, high, interleaved)


def estimate_paired_difference(
    pairs: Sequence[RoundPair], figure: Callable[[ProcessFigures], float], confidence: float, *, timed: bool = True
) -> Estimate:
    """Estimate the difference in a figure between interleaved sides.

    The result is the narrowest of three estimates: plain, without the outlying rounds, and at equal core speed.
    """
    differences = [figure(pair.candidate) - figure(pair.baseline) for pair in pairs]
    estimates = [intervals.estimate_mean(differences, confidence, trimmed=trimmed) for trimmed in (False, True)]
    sides = [pair.baseline for pair in pairs], [pair.candidate for pair in pairs]
    before, after = (
        [(math.log(figures.core_speed), figure(figures)) for figures in side if figures.core_speed] for side in sides
    )
    cpu_shares = [fmean(figures.cpu_share or 0 for figures in side) for side in sides]
    # A side that keeps more cores busy slows them down itself, and that is part of the difference.
    same_workers = pairs[0].baseline.workers == pairs[0].candidate.workers
    similar_load = same_workers and max(cpu_shares) - min(cpu_shares) < _SIMILAR_CPU_SHARE
    if timed and similar_load and len(before) == len(after) == len(pairs):
        speed_gaps = [new_speed - old_speed for (old_speed, _), (new_speed, _) in zip(before, after, strict=True)]
        speed_gap = intervals.estimate_mean(speed_gaps, _SPEED_GAP_CONFIDENCE)
        # A neighbour's load can fall in step with the rounds, so a difference that it would explain is in doubt.
        doubt = min(cpu_shares) * abs(speed_gap.value)
        estimates = [Estimate(estimate.value, estimate.margin + doubt) for estimate in estimates]
        if abs(speed_gap.value) <= speed_gap.margin:
            estimates += filter(None, [intervals.difference_at_equal_x(before, after, confidence)])
    return min(estimates, key=lambda estimate: estimate.margin)


def _unpaired_scatter(
    baseline: ResultGroup, candidate: ResultGroup, metric: Metric, scale: Callable[[float], float], confidence: float
) -> tuple[float | None, int]:
    """Return the margin that the scatter of the values gives, and the degrees of freedom between sessions.

    The repeats of one session share the state of the machine, so their scatter alone understates the noise.
    """
    sides = [
        [list(map(scale, values)) for result in group if (values := metric_values([result], metric))]
        for group in (baseline, candidate)
    ]
    before, after = ([value for session in sessions for value in session] for sessions in sides)
    margin = intervals.difference_margin(before, after, confidence)
    session_means = [[fmean(session) for session in sessions] for sessions in sides]
    freedom = sum(map(len, session_means)) - 2
    if freedom >= _MIN_SESSION_FREEDOM:
        pooled_variance = sum(map(intervals.sum_of_squares, session_means)) / freedom
        standard_error = math.sqrt(pooled_variance * sum(1 / len(means) for means in session_means))
        margin = max(margin or 0, intervals.t_value(confidence, freedom) * standard_error)
    return margin, freedom


def _machine_drift(baseline: ResultGroup, candidate: ResultGroup, metric: Metric, freedom: int) -> _Margins:
    """Return how much of a change between separate sessions the machine alone may explain."""
    doubt = max(1 - freedom / _TRUSTED_SESSION_FREEDOM, 0)
    drift = max(_SESSION_DRIFT * doubt, _MIN_MARGIN)
    if metric.unit not in _TIMED_UNITS:
        return _Margins(drift, drift)
    sides = observations_with(baseline, metric), observations_with(candidate, metric)
    if metric.unit == "s":  # the CPU share is that of the stages, which do not describe a first batch or a build
        cpu_share = 1.0
    else:
        cpu_share = min(fmean(1 if run.cpu_share is None else run.cpu_share for run in side) for side in sides)
    old_speeds, new_speeds = (
        [run.core_speed * max(1 - run.core_wait_share, _MIN_CORE_SHARE) for run in side if run.core_speed]
        for side in sides
    )
    if not old_speeds or not new_speeds:
        drift += _UNKNOWN_SPEED_DRIFT * cpu_share * doubt
        return _Margins(drift, drift)
    if min(map(len, sides)) < 2:
        drift += _SINGLE_RUN_DRIFT * cpu_share * doubt
    # A slower machine may explain a worse result, and a faster machine a better one.
    slowdown = cpu_share * math.log(fmean(old_speeds) / fmean(new_speeds))
    explained_drop = slowdown if metric.better == "higher" else -slowdown
    return _Margins(drift + max(-explained_drop, 0), drift + max(explained_drop, 0))
