"""Student's intervals, for the few observations that whole process runs allow."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

_MAX_FREEDOM = 200
_TRIMMED = 0.2


class Estimate(NamedTuple):
    """A mean, and how far the truth may lie from it."""

    value: float
    margin: float


def t_value(confidence: float, freedom: float) -> float:
    """How many standard errors the two-sided interval spans on each side."""
    return _t_value(confidence, max(min(int(freedom), _MAX_FREEDOM), 1))


@functools.cache
def _t_value(confidence: float, freedom: int) -> float:
    low, high = 0.0, math.pi / 2
    for _ in range(50):
        angle = (low + high) / 2
        low, high = (angle, high) if _within(angle, freedom) < confidence else (low, angle)
    return math.sqrt(freedom) * math.tan(low)


def _within(angle: float, freedom: int) -> float:
    """The probability of |t| < sqrt(freedom) * tan(angle), which is a finite series for whole degrees of freedom."""
    odd = freedom % 2
    term, total = math.cos(angle) ** odd, 0.0
    for power in range(odd, freedom - 1, 2):
        total += term
        term *= math.cos(angle) ** 2 * (power + 1) / (power + 2)
    return (angle + math.sin(angle) * total) * 2 / math.pi if odd else math.sin(angle) * total


def squares(values: Sequence[float]) -> float:
    """The sum of the squared distances from the mean."""
    mean = fmean(values)
    return math.fsum((value - mean) * (value - mean) for value in values)


def mean_interval(values: Sequence[float], confidence: float = 0.95) -> tuple[float | None, float | None, float | None]:
    """The mean, and its bounds if there are two values. Positive ones get bounds that are positive too."""
    if len(values) < 2:
        return next(iter(values), None), None, None
    mean = fmean(values)
    if min(values) <= 0:
        margin = one_sample(values, confidence).margin
        return mean, mean - margin, mean + margin
    factor = math.exp(min(one_sample([math.log(value) for value in values], confidence).margin, 100))
    return mean, mean / factor, mean * factor


def one_sample(values: Sequence[float], confidence: float, *, trimmed: bool = False) -> Estimate:
    """Of at least two values. `trimmed` leaves out the highest and the lowest fifth, with Yuen's error."""
    count, ranked = len(values), sorted(values)
    cut = int(_TRIMMED * count) * trimmed
    kept = ranked[cut : count - cut]
    pulled_in = [kept[0]] * cut + kept + [kept[-1]] * cut
    error = math.sqrt(squares(pulled_in) / (len(kept) * (len(kept) - 1)))
    return Estimate(fmean(kept), t_value(confidence, len(kept) - 1) * error)


def two_samples(first: Sequence[float], second: Sequence[float], confidence: float) -> float | None:
    """The margin of the difference of the means: Welch's, or by one side's spread if the other has a single value."""
    sides = [side for side in (first, second) if len(side) > 1]
    if len(sides) < 2:
        if not sides:
            return None
        count = len(sides[0])
        return t_value(confidence, count - 1) * math.sqrt(squares(sides[0]) / (count - 1) * (1 + 1 / count))
    parts = [squares(side) / (len(side) * (len(side) - 1)) for side in sides]
    if not (whole := sum(parts)):
        return 0
    freedom = 1 / sum((part / whole) ** 2 / (len(side) - 1) for part, side in zip(parts, sides, strict=True))
    return t_value(confidence, freedom + 1e-9) * math.sqrt(whole)


def adjusted(
    first: Sequence[tuple[float, float]], second: Sequence[tuple[float, float]], confidence: float
) -> Estimate | None:
    """The difference of two sides' y at equal x, from (x, y) points and one slope for both. None without a slope."""
    sides = [(fmean(x for x, _ in side), fmean(y for _, y in side), side) for side in (first, second)]
    centred = [(x - mean_x, y - mean_y) for mean_x, mean_y, side in sides for x, y in side]
    spread, freedom = math.fsum(x * x for x, _ in centred), len(centred) - 3
    if freedom < 1 or spread <= 0:
        return None
    slope, apart = math.fsum(x * y for x, y in centred) / spread, sides[1][0] - sides[0][0]
    variance = math.fsum((y - slope * x) ** 2 for x, y in centred) / freedom
    error = math.sqrt(variance * (1 / len(first) + 1 / len(second) + apart * apart / spread))
    return Estimate(sides[1][1] - sides[0][1] - slope * apart, t_value(confidence, freedom) * error)
