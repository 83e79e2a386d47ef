"""`compare`, `check` and `History`."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Iterable, Mapping
from dataclasses import replace

from unstall.benchmarking import plan
from unstall.common import arguments
from unstall.common.errors import RunFileError, UsageError
from unstall.common.masking.text import mask_label, mask_tags, mask_title, mask_value
from unstall.common.masking.words import MASK
from unstall.comparison import choosing, gating, ranking, sources, trends
from unstall.comparison.result import Check, Comparison, Metric, Result, Trends
from unstall.comparison.sources import Found, Given
from unstall.runfile import history

Metrics = str | Metric | Iterable[str | Metric] | None
Tags = Mapping[str, object] | None

_WITH_DIRECTION = re.compile(r"(.+?):(higher|lower)(?::(.*))?", re.DOTALL)


def compare(
    *runs: Given,
    metric: Metrics = None,
    scenario: str | None = None,
    tags: Tags = None,
    by: str | None = None,
    noise: float | None = None,
) -> Comparison:
    """Rank runs, the configurations of benchmarks, or records of your own, within each scenario."""
    if not runs:
        raise UsageError("Nothing to compare. Give a benchmark, several runs, or records.")
    if not isinstance(by, str | None):
        raise arguments.wrong("by", "the name of one tag or setting", by)
    tags, noise = _tags(tags), None if noise is None else _fraction("noise", noise)
    found = [sources.find(run, [*tags, *filter(None, [by])]) for run in runs]
    return ranking.compare(_chosen(sources.apart(found), scenario, tags), _metrics(metric), by, noise)


def check(
    run: Given,
    against: Given,
    *,
    metric: Metrics = None,
    threshold: float | Mapping[str, float] | None = None,
    scenario: str | None = None,
    tags: Tags = None,
    noise: float | None = None,
    any_machine: bool = False,
) -> Check:
    """Gate `run` against another, a history, or the configuration of its own that `against` names."""
    given = {} if threshold is None else threshold if isinstance(threshold, Mapping) else {"": threshold}
    thresholds = {str(name): _fraction("threshold", value) for name, value in given.items()}
    tags, noise = _tags(tags), None if noise is None else _fraction("noise", noise)
    found = sources.find(run, list(tags))
    baseline = _baseline(found, against, tags)
    results = found.results
    if not baseline.is_history:
        own = {(result.sitting, result.name) for result in baseline.results}
        results = [result for result in results if (result.sitting, result.name) not in own] or results
    results = _chosen(results, scenario, tags)
    if found.is_history:
        results = [side[-1] for side in choosing.sides(results)]
    baselines = [
        result
        for result in baseline.results
        if all(choosing.label_of(result, key) in (None, str(value)) for key, value in tags.items())
    ]
    rules = gating.Rules(metrics=_metrics(metric), thresholds=thresholds, noise=noise, any_machine=any_machine)
    return gating.check(results, baselines, rules, from_history=baseline.is_history)


class History:
    """A folder of results over time. It stands for that folder wherever a path is taken."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.path = arguments.path("folder", folder)

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"History({str(self.path)!r})"

    def add(self, *runs: Given, commit: str | None = None) -> int:
        """Store their figures, and return how many results were new. `commit` replaces the one that they have."""
        if not runs:
            raise UsageError("Nothing to add. Give a benchmark, a run, or records.")
        commit = None if commit is None else str(commit).encode(errors="replace").decode()
        now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
        results = [result for run in runs for result in sources.find(run).results]
        dated = [replace(result, created=result.created or now, commit=commit or result.commit) for result in results]
        return history.add(self.path, dated, time.time_ns())

    def trends(self, *, metric: Metrics = None, scenario: str | None = None, tags: Tags = None) -> Trends:
        """Each thing's values over time, and where their level changed."""
        return trends.trends(_chosen(history.read(self.path), scenario, _tags(tags)), _metrics(metric))


def _tags(given: Tags) -> dict[str, str]:
    """Masked as stored ones are. One that is masked whole would match any value."""
    typed = arguments.tags(given)
    for key, value in typed.items():
        if str(value) != MASK and mask_value(key, str(value), lenient=True) == MASK:
            raise choosing.masked_error(mask_title(key))
    return mask_tags(typed)


def _fraction(name: str, value: object) -> float:
    """A threshold of 5 would let everything pass, and nobody would notice."""
    fraction = plan.number(name, value, 0)
    if isinstance(fraction, int) and fraction >= 1:
        raise UsageError(
            f"{name}={fraction} would be {fraction:.0%}. Write {fraction / 100} for {fraction}%, "
            f"or {fraction:.1f} if you mean it."
        )
    return float(fraction)


def _baseline(found: Found, against: Given, tags: Mapping[str, object]) -> Found:
    """A name in the run itself comes before a path, unless that path is a run or a file of metrics."""
    if not isinstance(against, str):
        return sources.find(against, list(tags))
    is_script = against.endswith(".py") or ".py:" in against
    if (is_script or not os.path.exists(against)) and (own := choosing.named(found.results, against)):
        return Found(found.label, own)
    try:
        return sources.find(against, list(tags))
    except RunFileError as error:
        if len(found.results) < 2 or found.is_history:
            raise
        if choosing.named(found.results, mask_label(against)):
            return Found(found.label, sources.named(found, against))
        names = choosing.listed(result.name for result in found.results)
        raise UsageError(f"{error} Or name one of those in {found.label}: {names}.") from error


def _chosen(results: list[Result], scenario: str | None, tags: Mapping[str, object]) -> list[Result]:
    chosen = choosing.filtered(results, scenario and mask_title(scenario), tags)
    if results and not chosen:
        scenarios = choosing.listed(result.scenario for result in results if result.scenario)
        known = choosing.listed(f"{key}={value}" for result in results for key, value in result.tags.items())
        raise UsageError(
            f"No result has that scenario and those tags. The scenarios are: {scenarios}. The tags: {known}."
        )
    return chosen


def _metrics(asked: Metrics) -> list[Metric]:
    """A string is `NAME`, `NAME:higher`, `NAME:lower`, or one of the last two with `:UNIT`."""
    metrics = []
    for one in _listed(asked):
        if isinstance(one, str):
            parts = _WITH_DIRECTION.fullmatch(one)
            one = (
                Metric(parts[1], parts[3] or "", "higher" if parts[2] == "higher" else "lower")
                if parts
                else Metric(one)
            )
        if not isinstance(one, Metric) or not isinstance(one.name, str) or not isinstance(one.unit, str):
            raise arguments.wrong("metric", 'a name as in "top1:higher", a Metric, or a list of those', one)
        if one.better not in (None, "higher", "lower"):
            raise UsageError(f"better must be 'higher' or 'lower', not {one.better!r}.")
        metrics.append(one)
    return metrics


def _listed(asked: object) -> Iterable[object]:
    if asked is None:
        return ()
    return asked if isinstance(asked, Iterable) and not isinstance(asked, (str, Mapping)) else [asked]
