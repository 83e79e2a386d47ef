"""Find the ranks and values that a result lacks, so that no figure is ranked or gated as if it were complete."""

from __future__ import annotations

from collections.abc import Iterable

from unstall.analysis.system.ranks import format_ranks
from unstall.common import units
from unstall.comparison.selection import ResultGroup, metric_values
from unstall.runfile.results import MeasuredResult, Metric


def cover_same_ranks(results: Iterable[MeasuredResult]) -> bool:
    """Return whether all results cover their whole job, or all cover the same part of it, such as its first host."""
    return len({result.missing_ranks or () for result in results}) <= 1


def without_partial_runs(group: ResultGroup) -> ResultGroup:
    """Leave out the results that lack some ranks of their job."""
    return [result for result in group if not result.missing_ranks]


def partial_runs_note(group: ResultGroup) -> str:
    """Return the note that says how many results were left out for lacking ranks."""
    count = units.count(len(group) - len(without_partial_runs(group)), "result")
    return f"{group[-1].name}: Left out {count} without {list_missing_ranks(group)}."


def list_missing_ranks(group: ResultGroup) -> str:
    """Name the ranks that any result of the group lacks."""
    missing = sorted({rank for result in group for rank in result.missing_ranks or ()})
    return format_ranks(missing) if missing else "no rank"


def describe_non_finite(group: ResultGroup, metric: Metric) -> str | None:
    """Return a sentence if any value of the metric is NaN or infinite. The mean of the others would flatter it."""
    problems = [result.not_finite[metric.name] for result in group if metric.name in result.not_finite]
    if not problems:
        return None
    count = units.count(sum(problem.count for problem in problems), "value")
    return f"{metric.name} is NaN or infinite in {count}, first in {problems[0].first_place}."


def non_finite_notes(stored: ResultGroup, metric: Metric) -> list[str]:
    """Return a note if some results in a history are left out because the metric is NaN or infinite in them."""
    if not (count := sum(metric.name in result.not_finite for result in stored)):
        return []
    left_out = units.count(count, "stored result")
    return [f"{stored[-1].name}: Left out {left_out} in which {metric.name} is NaN or infinite."]


def describe_lost_values(
    baseline: ResultGroup, candidate: ResultGroup, metric: Metric, *, requested: bool
) -> str | None:
    """Return a sentence if the user's records lack values that the baseline has. Many writers save NaN as a blank."""
    if candidate[-1].kind != "records" or not metric_values(baseline, metric):
        return None
    blanks = _count_blanks(candidate, metric)
    if blanks and not _count_blanks(baseline, metric):
        return (
            f"{metric.name} is empty in {units.count(blanks, 'record')}, which may stand for NaN, and in none of the "
            "baseline's. Fill in or remove what is empty."
        )
    if (blanks or requested) and not metric_values(candidate, metric):
        return f"The run has no number for {metric.name}, and the baseline has."
    return None


def blank_value_notes(group: ResultGroup, metric: Metric) -> list[str]:
    """Return a note if some records were left out because the metric is empty in them."""
    blanks = _count_blanks(group, metric)
    return [f"{group[-1].name}: Left out {units.count(blanks, 'record')} with no {metric.name}."] if blanks else []


def _count_blanks(group: ResultGroup, metric: Metric) -> int:
    return sum(result.blank_counts.get(metric.name, 0) for result in group)
