"""Follow a metric through a history, and find where its level changed."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from statistics import fmean, median

import numpy as np

from unstall.analysis.system.ranks import format_ranks
from unstall.comparison import change, choosing, differences, gaps, statistics
from unstall.comparison.change import Side
from unstall.comparison.result import Metric, Point, Result, Series, Step, Trends

_MIN_STEP = 0.05
_MIN_RUN = 2  # one odd point is no change of level
_FALSE_STEPS = 0.01
_LEAST_NOISE = 0.005
_BASELINE_SITTINGS = 20
_ODD = 6  # median distances from the median
_WINDOWS = (8, 16, 32, 64, 256)


def trends(results: Sequence[Result], asked: Sequence[Metric]) -> Trends:
    """`results` are oldest first."""
    sides = choosing.sides(results)
    kinds = [[side for side in sides if (side[0].kind == "records") is own] for own in (False, True)]
    chosen = [(some, choosing.metrics(asked, some)) for some in ([sides] if asked else kinds) if some]
    series, notes = [], choosing.masked_notes(results)
    for side, metric in ((side, metric) for some, metrics in chosen for side in some for metric in metrics):
        partial = gaps.partial_among(side)
        series.append(_series([r for r in side if not partial(r) and metric.name not in r.not_finite], metric))
        if any(map(partial, side)):
            notes.append(gaps.partial_note(side, partial))
        elif side[-1].missing_ranks:
            notes.append(f"{side[-1].name}: Every result lacks {format_ranks(side[-1].missing_ranks)}.")
        notes += filter(None, [gaps.not_finite_note(side, metric), gaps.blank_note(side, metric)])
    return Trends(series=tuple(one for one in series if one.points), notes=tuple(dict.fromkeys(notes)))


def earlier(side: Side, history: Side) -> list[Result]:
    """The stored results that came before `side`, which may be stored itself."""
    own = {result.sitting for result in side}
    stored = next((at for at, result in enumerate(history) if result.sitting in own), len(history))
    return [result for result in history[:stored] if result.observations or result.not_finite]


def level(history: Side, result: Result, metric: Metric) -> Side:
    """What to hold `result` against: the latest since the last step, from its hardware and with its tags if any are."""
    if not (like := [one for one in history if change.values([one], metric)]):
        return history
    like = [one for one in like if {**one.machine, "host": None} == {**result.machine, "host": None}] or like
    like = [one for one in like if one.tags == result.tags] or like
    values = [fmean(change.values([one], metric)) for one in like]
    first = max([len(like) - _BASELINE_SITTINGS, 0, *step_starts(values)])
    # One odd result, such as last night's regression, must not widen the gate.
    middle = median(values[first:])
    reach = max(_ODD * median(abs(value - middle) for value in values[first:]), _MIN_STEP * abs(middle))
    return [one for one, value in zip(like[first:], values[first:], strict=True) if abs(value - middle) <= reach]


def step_starts(values: Sequence[float]) -> list[int]:
    """Where each new level begins. Stretches are split at their clearest change, for as long as there is one."""
    if len(values) < 2 * _MIN_RUN:
        return []
    series = np.array(values, float)
    series = np.log(series) if series.min() > 0 else series / (np.abs(series).mean() or 1)
    # The median of three takes out single odd points, and leaves a step where it is.
    smooth = np.pad(np.median([series[:-2], series[1:-1], series[2:]], axis=0), 1, "edge")
    found, waiting = [], [(0, len(series))]
    while waiting:
        first, last = waiting.pop()
        if (at := _split(series[first:last], smooth[first:last])) is not None:
            found.append(first + at)
            waiting += [(first, first + at), (first + at, last)]
    return sorted(found)


def _split(series: np.ndarray, smooth: np.ndarray) -> int | None:
    if (count := len(series)) < 2 * _MIN_RUN:
        return None
    # From neighbours' differences, which the steps themselves hardly touch.
    jumps = np.sort(np.abs(np.diff(series)))
    noise = max(float(np.sqrt(np.mean(np.minimum(jumps, 3 * np.median(jumps)) ** 2) / 2)), _LEAST_NOISE)
    sums, at = np.pad(np.cumsum([series, smooth], axis=1), ((0, 0), (1, 0))), np.arange(_MIN_RUN, count - _MIN_RUN + 1)
    best = (0.0, 0)
    # Short windows find a level that later went back to the old one.
    for window in (count, *(width for width in _WINDOWS if width < count), _MIN_RUN * 2):
        before, after = np.minimum(at, window), np.minimum(count - at, window)
        step = np.abs((sums[:, at + after] - sums[:, at]) / after - (sums[:, at] - sums[:, at - before]) / before).min(
            0
        )
        clarity = (step >= _MIN_STEP) * step / (noise * np.sqrt(1 / before + 1 / after))
        best = max(best, (float(clarity.max()), int(at[clarity.argmax()])))
    needed = statistics.t_value(
        1 - _FALSE_STEPS / (1 << count.bit_length() - 1), count - 1 if count < 8 else 0.7 * count
    )
    if best[0] <= needed:
        return None
    # A wide window finds the step, and the points beside it place it.
    near = [one for one in range(best[1] - 2, best[1] + 3) if _MIN_RUN <= one <= count - _MIN_RUN]
    return max(near, key=lambda one: abs(series[one : one + _MIN_RUN].sum() - series[one - _MIN_RUN : one].sum()))


def _series(side: Side, metric: Metric) -> Series:
    assert metric.better is not None
    side = [result for result in side if change.values([result], metric)]
    points = []
    for result in side:
        values = change.values([result], metric)
        value, low, high = statistics.mean_interval(values)
        assert value is not None
        points.append(
            Point(
                created=result.created, commit=result.commit, value=value, low=low, high=high, observations=len(values)
            )
        )
    bounds = [0, *step_starts([point.value for point in points]), len(points)]
    steps = []
    for (first, at), (_, last) in pairwise(pairwise(bounds)):
        before, after = (median(point.value for point in part) for part in (points[first:at], points[at:last]))
        steps.append(
            Step(
                index=at,
                created=side[at].created,
                commit=side[at].commit,
                before=before,
                after=after,
                change=(after - before) / abs(before) if before else None,
                outcome="improved" if (after > before) == (metric.better == "higher") else "regressed",
                stages=differences.of_stages(side[first:at][-_BASELINE_SITTINGS:], side[at:last][:_BASELINE_SITTINGS]),
                differences=differences.of_results(side[at - 1], side[at]),
            )
        )
    name, scenario = (side[0].name, side[0].scenario) if side else ("", None)
    return Series(
        name=name,
        scenario=scenario,
        metric=metric.name,
        unit=metric.unit,
        better=metric.better,
        points=tuple(points),
        steps=tuple(steps),
    )
