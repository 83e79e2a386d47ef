"""Rank results, with ties where the data cannot tell them apart."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from unstall.common.errors import UsageError
from unstall.common.masking.words import MASK
from unstall.comparison import change, choosing, differences, gaps, statistics
from unstall.comparison.change import Change, Side
from unstall.comparison.result import Comparison, Entry, Metric, Ranking, Result

_CONFIDENCE = 0.95
_NEGLIGIBLE = 0.01  # between two processes' timings, however steady


def compare(results: Sequence[Result], asked: Sequence[Metric], by: str | None, noise: float | None) -> Comparison:
    """One ranking for each metric and scenario, and for each value of the tag or setting `by`."""
    if by is not None and all(choosing.label_of(result, by) is None for result in results):
        known = choosing.listed(key for result in results for key in (*result.tags, *result.settings))
        raise UsageError(f"No result has the tag or setting {by}. There are: {known}.")
    if by is not None and sum(choosing.label_of(result, by) == MASK for result in results) > 1:
        raise choosing.masked_error(by)
    parts: dict[str | None, list[Result]] = {}
    for result in results:
        title = " ".join(filter(None, [result.scenario, by and f"{by}={choosing.label_of(result, by)}"]))
        parts.setdefault(title or None, []).append(result)
    groups = {title: choosing.sides(some) for title, some in parts.items()}
    every = [side for sides in groups.values() for side in sides]
    metrics = choosing.metrics(asked, every)
    rankings = (_ranking(scenario, sides, metric, noise) for scenario, sides in groups.items() for metric in metrics)
    notes = [f"{result.name}: {note}" for result in results for note in result.notes] + choosing.masked_notes(results)
    for sides in groups.values():
        partial = gaps.partial_among([result for side in sides for result in side])
        notes += [gaps.partial_note(side, partial) for side in sides if 0 < sum(map(partial, side)) < len(side)]
    for side in every:
        notes += filter(None, (gaps.blank_note(side, metric) for metric in metrics))
        first, *others = ({**r.settings, **r.tags, "cache": None, "command": None} for r in side)
        if keys := sorted({key for other in others for key in {*first, *other} if first.get(key) != other.get(key)}):
            notes.append(
                f"{side[0].name} averages results that differ in {choosing.listed(keys)}. Split them with --by."
            )
    if len({result.kind for result in results} - {"records"}) > 1:
        notes.append("A run has a training step and a benchmark has none, so their figures mean different things.")
    hardware = {tuple(item for item in r.machine.items() if item[0] != "host") for r in results if r.machine}
    if len(hardware) > 1:
        notes.append("These results come from different machines.")
    return Comparison(rankings=tuple(rankings), notes=tuple(dict.fromkeys(notes)))


def _ranking(scenario: str | None, sides: Sequence[Side], metric: Metric, noise: float | None) -> Ranking:
    assert metric.better is not None
    sign = -1 if metric.better == "higher" else 1

    def against(baseline: Side, side: Side) -> Change:
        found = change.between(baseline, side, metric, _CONFIDENCE, noise)
        assert found is not None
        return found

    partial = gaps.partial_among([result for side in sides for result in side])
    ranked, unranked = [], []
    for side in sides:
        usable = [result for result in side if not partial(result)]
        problem = gaps.not_finite(side, metric)
        if not problem and change.values(usable, metric):
            ranked.append(usable)
            continue
        entry = _entry(side, metric, None, False, side, None)
        if problem:
            entry = replace(entry, value=None, low=None, high=None, error=problem)
        unranked.append(entry if usable else replace(entry, error=gaps.not_comparable(side)))
    # Each is held against the same one, so that rounds in which the machine slowed down do not decide the order.
    ranked = sorted(ranked, key=lambda side: sign * against(ranked[0], side).size)
    ranks, leader = [], 0
    for at, side in enumerate(ranked):
        leader = leader if _ties(against(ranked[leader], side), side) else at
        ranks.append(leader + 1)
    shared = Counter(ranks)
    entries = [
        _entry(side, metric, rank, shared[rank] > 1, ranked[0], against(ranked[0], side))
        for side, rank in zip(ranked, ranks, strict=True)
    ]
    entries += unranked
    return Ranking(
        scenario=scenario, metric=metric.name, unit=metric.unit, better=metric.better, entries=tuple(entries)
    )


def _ties(found: Change, side: Side) -> bool:
    if found.low is None or found.high is None:
        return found.size == 0
    return found.low <= 0 <= found.high or (side[0].kind != "records" and abs(found.size) < _NEGLIGIBLE)


def _entry(side: Side, metric: Metric, rank: int | None, tied: bool, best: Side, found: Change | None) -> Entry:
    values = change.values(side, metric)
    value, low, high = statistics.mean_interval(values, _CONFIDENCE)
    sizes = (found.size, found.low, found.high) if found and found.baseline > 0 else (None,) * 3
    ratio, ratio_low, ratio_high = (None if size is None else 1 + size for size in sizes)
    return Entry(
        name=side[-1].name,
        rank=rank,
        tied=tied,
        value=value,
        low=low,
        high=high,
        ratio=ratio,
        ratio_low=None if side is best else ratio_low,
        ratio_high=None if side is best else ratio_high,
        observations=len(values),
        tags=side[-1].tags,
        differences=differences.of_results(best[-1], side[-1]),
        stages=differences.of_stages(best, side) if metric.unit != "B" else (),
        error=side[-1].error,
    )
