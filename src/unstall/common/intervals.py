"""Confidence intervals by Student's t, for the few observations that whole process runs allow."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

_MAX_DEGREES_OF_FREEDOM = 200  # beyond this, t changes by less than 1%
_BISECTIONS = 50  # enough for the precision of a float
_TRIMMED_SHARE = 0.2  # at each end, the usual choice for Yuen's method
_MAX_LOG_MARGIN = 100  # keeps exp() finite


class Estimate(NamedTuple):
    """An estimated value, and how far the truth may lie from it on either side."""

    value: float
    margin: float


class MeanInterval(NamedTuple):
    """A mean and its confidence interval. The mean needs one value, and the bounds need two."""

    mean: float | None
    low: float | None
    high: float | None


def t_value(confidence: float, degrees_of_freedom: float) -> float:
    """Return how many standard errors a two-sided interval spans on each side."""
    return _solve_t(confidence, max(min(int(degrees_of_freedom), _MAX_DEGREES_OF_FREEDOM), 1))


@functools.cache
def _solve_t(confidence: float, freedom: int) -> float:
    low, high = 0.0, math.pi / 2
    for _ in range(_BISECTIONS):
        angle = (low + high) / 2
        low, high = (angle, high) if _probability_within(angle, freedom) < confidence else (low, angle)
    return math.sqrt(freedom) * math.tan(low)


def _probability_within(angle: float, freedom: int) -> float:
    """Return the probability of |t| < sqrt(freedom) * tan(angle), a finite series for whole degrees of freedom."""
    first_power = freedom % 2
    term, total = math.cos(angle) ** first_power, 0.0
    for power in range(first_power, freedom - 1, 2):
        total += term
        term *= math.cos(angle) ** 2 * (power + 1) / (power + 2)
    return (angle + math.sin(angle) * total) * 2 / math.pi if first_power else math.sin(angle) * total


def sum_of_squares(values: Sequence[float]) -> float:
    """Return the sum of the squared distances from the mean."""
    mean = fmean(values)
    return math.fsum((value - mean) * (value - mean) for value in values)


def mean_interval(values: Sequence[float], confidence: float = 0.95) -> MeanInterval:
    """Return the mean with its interval. Positive values get an interval on logarithms, which stays positive."""
    if len(values) < 2:
        return MeanInterval(next(iter(values), None), None, None)
    mean = fmean(values)
    if min(values) <= 0:
        margin = estimate_mean(values, confidence).margin
        return MeanInterval(mean, mean - margin, mean + margin)
    log_margin = estimate_mean([math.log(value) for value in values], confidence).margin
    factor = math.exp(min(log_margin, _MAX_LOG_MARGIN))
    return MeanInterval(mean, mean / factor, mean * factor)


def estimate_mean(values: Sequence[float], confidence: float, *, trimmed: bool = False) -> Estimate:
    """Estimate the mean of two or more values. `trimmed` leaves out the highest and lowest fifth (Yuen's method)."""
    cut = int(_TRIMMED_SHARE * len(values)) if trimmed else 0
    kept = sorted(values)[cut : len(values) - cut]
    winsorised = [kept[0]] * cut + kept + [kept[-1]] * cut
    standard_error = math.sqrt(sum_of_squares(winsorised) / (len(kept) * (len(kept) - 1)))
    return Estimate(fmean(kept), t_value(confidence, len(kept) - 1) * standard_error)


def difference_margin(first: Sequence[float], second: Sequence[float], confidence: float) -> float | None:
    """Return Welch's margin for the difference of two means.

    A sample of one value borrows the spread of the other. If both have only one, the margin is unknown.
    """
    samples = [sample for sample in (first, second) if len(sample) > 1]
    if not samples:
        return None
    if len(samples) == 1:
        count = len(samples[0])
        return t_value(confidence, count - 1) * math.sqrt(sum_of_squares(samples[0]) / (count - 1) * (1 + 1 / count))
    variances = [sum_of_squares(sample) / (len(sample) * (len(sample) - 1)) for sample in samples]
    if not (total := sum(variances)):
        return 0
    freedom = 1 / sum((part / total) ** 2 / (len(sample) - 1) for part, sample in zip(variances, samples, strict=True))
    return t_value(confidence, freedom + 1e-9) * math.sqrt(total)  # rounding must not cost a whole degree


def difference_at_equal_x(
    first: Sequence[tuple[float, float]], second: Sequence[tuple[float, float]], confidence: float
) -> Estimate | None:
    """Estimate how much higher y is in the second set of (x, y) points than in the first, at the same x.

    This is an analysis of covariance, with one slope for both sets. Return None if no slope can be fitted.
    """
    mean_xs = [fmean(x for x, _ in points) for points in (first, second)]
    mean_ys = [fmean(y for _, y in points) for points in (first, second)]
    centred = [
        (x - mean_x, y - mean_y)
        for mean_x, mean_y, points in zip(mean_xs, mean_ys, (first, second), strict=True)
        for x, y in points
    ]
    x_spread = math.fsum(x * x for x, _ in centred)
    freedom = len(centred) - 3  # two means and the slope were fitted
    if freedom < 1 or x_spread <= 0:
        return None
    slope = math.fsum(x * y for x, y in centred) / x_spread
    x_gap = mean_xs[1] - mean_xs[0]
    variance = math.fsum((y - slope * x) ** 2 for x, y in centred) / freedom
    standard_error = math.sqrt(variance * (1 / len(first) + 1 / len(second) + x_gap * x_gap / x_spread))
    return Estimate(mean_ys[1] - mean_ys[0] - slope * x_gap, t_value(confidence, freedom) * standard_error)
