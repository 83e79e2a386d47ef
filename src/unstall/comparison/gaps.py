"""Find what a result lacks, so that no figure is ranked or gated as if it were whole: ranks, or usable values."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from unstall.analysis.system.ranks import format_ranks
from unstall.common import units
from unstall.comparison import change
from unstall.comparison.change import Side
from unstall.comparison.result import Metric, Result


def lack_the_same_ranks(results: Sequence[Result]) -> bool:
    """Whether they can be compared: all are whole, or all are the same part of a job, such as its first host."""
    return len({result.missing_ranks or () for result in results}) <= 1


def partial_among(results: Sequence[Result]) -> Callable[[Result], bool]:
    """Return a test for the results that lack ranks, and so cannot stand beside the others."""
    alike = lack_the_same_ranks(results)
    return lambda result: not alike and bool(result.missing_ranks)


def partial_note(side: Side, partial: Callable[[Result], bool]) -> str:
    """Return the note for a side of which some results were left out for lacking ranks."""
    left_out = [result for result in side if partial(result)]
    return f"{side[-1].name}: Left out {units.count(len(left_out), 'result')} without {lacking(left_out)}."


def not_comparable(side: Side) -> str:
    """Return the reason why a side that lacks ranks is not ranked."""
    return f"Not ranked, since it lacks {lacking(side)}. Give a folder with the runs of all hosts."


def lacking(side: Side) -> str:
    """Name the ranks that any of the results lacks."""
    missing = sorted({rank for result in side for rank in result.missing_ranks or ()})
    return format_ranks(missing) if missing else "no rank"


def not_finite(side: Side, metric: Metric) -> str | None:
    """Return a sentence if any value of the metric is NaN or infinite. The mean of the others would flatter it."""
    if not (found := [result.not_finite[metric.name] for result in side if metric.name in result.not_finite]):
        return None
    count = units.count(sum(one.values for one in found), "value")
    return f"{metric.name} is NaN or infinite in {count}, first in {found[0].first}."


def not_finite_note(history: Side, metric: Metric) -> str | None:
    """Return the note for a history of which some results were left out for NaN or infinity."""
    count = sum(metric.name in result.not_finite for result in history)
    left_out = f"Left out {units.count(count, 'stored result')} in which {metric.name} is NaN or infinite."
    return f"{history[-1].name}: {left_out}" if count else None


def lost_values(baseline: Side, side: Side, metric: Metric, *, is_asked: bool) -> str | None:
    """Return a sentence if the user's records lack values that the baseline has. Many writers save NaN as a blank."""
    if side[-1].kind != "records" or not change.values(baseline, metric):
        return None
    if (blank := _blank(side, metric)) and not _blank(baseline, metric):
        return (
            f"{metric.name} is empty in {units.count(blank, 'record')}, which may stand for NaN, and in none of the "
            "baseline's. Fill in or remove what is empty."
        )
    if (blank or is_asked) and not change.values(side, metric):
        return f"The run has no number for {metric.name}, and the baseline has."
    return None


def blank_note(side: Side, metric: Metric) -> str | None:
    """Return the note for records that were left out because the metric is empty in them."""
    blank = _blank(side, metric)
    return f"{side[-1].name}: Left out {units.count(blank, 'record')} with no {metric.name}." if blank else None


def _blank(side: Side, metric: Metric) -> int:
    return sum(result.blank.get(metric.name, 0) for result in side)
