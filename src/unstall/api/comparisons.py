"""The public `compare`, `check` and `History`."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from unstall.benchmarking.plan import require_number
from unstall.common.arguments import argument_error, check_path, check_tags
from unstall.common.errors import UsageError
from unstall.common.masking.text import mask_tags, mask_title, mask_value
from unstall.common.masking.words import MASK
from unstall.comparison import selection, sources
from unstall.comparison.gate import GateRules, check_results
from unstall.comparison.ranking import rank_results
from unstall.comparison.result import Check, Comparison, Trends
from unstall.comparison.sources import PathOrRecords
from unstall.comparison.trends import find_trends
from unstall.runfile.history import add_to_history, read_history
from unstall.runfile.results import Metric

Metrics = str | Metric | Iterable[str | Metric] | None
Tags = Mapping[str, object] | None

_METRIC_WITH_DIRECTION = re.compile(r"(?P<name>.+?):(?P<better>higher|lower)(?::(?P<unit>.*))?", re.DOTALL)


def compare(
    *runs: PathOrRecords,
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
        raise argument_error("by", "the name of one tag or setting", by)
    wanted_tags = _parse_tags(tags)
    noise = None if noise is None else _require_fraction("noise", noise)
    tag_columns = [*wanted_tags, by] if by else list(wanted_tags)
    results = sources.label_by_source([sources.load_source(run, tag_columns) for run in runs])
    results = selection.respell_metrics(selection.select_by_labels(results, scenario, wanted_tags), {})
    return rank_results(results, _parse_metrics(metric), by, noise)


def check(
    run: PathOrRecords,
    against: PathOrRecords,
    *,
    metric: Metrics = None,
    threshold: float | Mapping[str, float] | None = None,
    scenario: str | None = None,
    tags: Tags = None,
    noise: float | None = None,
    any_machine: bool = False,
) -> Check:
    """Gate `run` against another run, a history, or the configuration of its own that `against` names."""
    thresholds = {} if threshold is None else threshold if isinstance(threshold, Mapping) else {"": threshold}
    rules = GateRules(
        metrics=_parse_metrics(metric),
        thresholds={str(name): _require_fraction("threshold", value) for name, value in thresholds.items()},
        noise=None if noise is None else _require_fraction("noise", noise),
        any_machine=any_machine,
    )
    wanted_tags = _parse_tags(tags)
    checked = sources.load_source(run, wanted_tags)
    baseline = sources.load_baseline(against, checked, wanted_tags)
    results = checked.results
    if not baseline.is_history:  # a configuration that serves as the baseline is not checked itself
        in_baseline = {(result.session_id, result.name) for result in baseline.results}
        results = [result for result in results if (result.session_id, result.name) not in in_baseline] or results
    results = selection.select_by_labels(results, scenario, wanted_tags)
    if checked.is_history:
        results = [group[-1] for group in selection.group_results(results)]
    baselines = [
        result
        for result in baseline.results
        if all(selection.tag_or_setting(result, key) in (None, value) for key, value in wanted_tags.items())
    ]
    spellings: dict[str, str] = {}
    results, baselines = (selection.respell_metrics(side, spellings) for side in (results, baselines))
    return check_results(results, baselines, rules, from_history=baseline.is_history)


class History:
    """A folder of results over time. It stands for that folder wherever a path is taken."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.path = check_path("folder", folder)

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"History({str(self.path)!r})"

    def add(self, *runs: PathOrRecords, commit: str | None = None) -> int:
        """Store the figures of the runs, and return how many results were new. `commit` replaces the recorded one."""
        if not runs:
            raise UsageError("Nothing to add. Give a benchmark, a run, or records.")
        commit = None if commit is None else str(commit).encode(errors="replace").decode()
        now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
        results = [result for run in runs for result in sources.load_source(run).results]
        dated = [replace(result, created=result.created or now, commit=commit or result.commit) for result in results]
        return add_to_history(self.path, dated, time.time_ns())

    def trends(self, *, metric: Metrics = None, scenario: str | None = None, tags: Tags = None) -> Trends:
        """Return the stored values over time, and the steps at which their level changed."""
        results = selection.select_by_labels(read_history(self.path), scenario, _parse_tags(tags))
        return find_trends(selection.respell_metrics(results, {}), _parse_metrics(metric))


def _parse_tags(tags: Tags) -> dict[str, str]:
    """Mask the tags as stored ones are masked. One that is masked whole is refused, since it would match any value."""
    typed = check_tags(tags)
    for key, value in typed.items():
        if str(value) != MASK and mask_value(key, str(value), lenient=True) == MASK:
            raise selection.masked_value_error(mask_title(key))
    return mask_tags(typed)


def _require_fraction(name: str, value: object) -> float:
    fraction = require_number(name, value, 0)
    # A threshold of 5 that was meant as 5% would let everything pass, and nobody would notice.
    if isinstance(fraction, int) and fraction >= 1:
        raise UsageError(
            f"{name}={fraction} would be {fraction:.0%}. Write {fraction / 100} for {fraction}%, "
            f"or {fraction:.1f} if you mean it."
        )
    return float(fraction)


def _parse_metrics(metrics: Metrics) -> list[Metric]:
    if metrics is None:
        return []
    if isinstance(metrics, Iterable) and not isinstance(metrics, (str, Mapping)):
        return [_parse_metric(metric) for metric in metrics]
    return [_parse_metric(metrics)]


def _parse_metric(metric: object) -> Metric:
    """Accept a Metric, `NAME`, `NAME:higher`, `NAME:lower`, or one of the last two followed by `:UNIT`."""
    if isinstance(metric, str):
        if (parts := _METRIC_WITH_DIRECTION.fullmatch(metric)) is None:
            return Metric(metric)
        return Metric(parts["name"], parts["unit"] or "", "higher" if parts["better"] == "higher" else "lower")
    if not isinstance(metric, Metric) or not isinstance(metric.name, str) or not isinstance(metric.unit, str):
        raise argument_error("metric", 'a name as in "top1:higher", a Metric, or a list of those', metric)
    if metric.better not in (None, "higher", "lower"):
        raise UsageError(f"better must be 'higher' or 'lower', not {metric.better!r}.")
    return metric
