"""Build the blocks that say what to do: the findings, the predicted gains and the source lines at fault."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from unstall.analysis.result import NEARLY_BEST, Finding, Loader, Prediction, Report
from unstall.common import units
from unstall.report import source_lines
from unstall.report.document import (
    BarChart,
    Block,
    Fix,
    Fixes,
    Heading,
    Hint,
    LineChart,
    Point,
    SideBySide,
    SourceLines,
    Table,
)
from unstall.report.loaders import has_ranks
from unstall.runfile.run import Manifest

_MAX_CHANGES = 4
# A smaller speed-up is within the error of the predictions.
_MIN_SPEEDUP = 1.05
_MAX_SOURCES = 6
# The source of a smaller stage is shown only if a finding names its line.
_MIN_SOURCE_SHARE = 0.05


def list_fixes(findings: Sequence[Finding], loaders: Sequence[Loader], *, name_ranks: bool = True) -> Fixes:
    """Word the findings in their order. Each names its loader and its rank if `loaders` has several."""
    several_loaders = len({(loader.name, loader.role) for loader in loaders}) > 1
    several_ranks = name_ranks and has_ranks(loaders)

    def word(finding: Finding) -> Fix:
        loader, rank = finding.loader if several_loaders else None, f"rank {finding.rank}" if several_ranks else None
        return Fix(
            code=finding.code,
            place=", ".join(filter(None, (finding.location, loader, rank))),
            message=finding.message,
            remedy=finding.remedy,
            speedup=finding.speedup,
            speedup_is_local=several_loaders,
        )

    return Fixes([word(finding) for finding in findings])


def describe_change(prediction: Prediction) -> str:
    """Return a prediction's change in words, or as the argument to paste."""
    change = prediction.change
    if "stage" in change:
        return f"{change['stage']} {'removed' if 'removed' in change else 'twice as fast'}"
    if "cores" in change:
        return f"{change['cores']} cores"
    if "accelerator_speedup" in change:
        return "an accelerator twice as fast"
    return ", ".join(f"{name}={value}" for name, value in change.items())


def best_changes(loader: Loader) -> list[Block]:
    """Build the table of the best change of each kind, the largest gain first."""
    if not loader.what_if:
        return []
    by_kind: dict[tuple[str, ...], list[Prediction]] = {}
    for prediction in loader.what_if:
        by_kind.setdefault(tuple(prediction.change), []).append(prediction)
    ranked = _by_gain(_first_near_best(predictions) for predictions in by_kind.values())
    best = [prediction for prediction in ranked if prediction.speedup >= _MIN_SPEEDUP][:_MAX_CHANGES]
    if not best:
        return [Heading("What if:", f"no change is predicted to gain {_MIN_SPEEDUP - 1:.0%}.")]
    rows = [
        (
            units.ratio(prediction.speedup),
            _starred_change(prediction),
            units.number(prediction.samples_per_second),
            _describe_interval(prediction) if prediction.low else "",
        )
        for prediction in best
    ]
    table = Table(("gain", "change", "samples/s", "interval"), rows, left=(1,), extra=(3,))
    return [Heading("What if"), table, *_caveats(best)]


def what_if_charts(loader: Loader) -> list[Block]:
    """Chart the rate against each loader setting that was varied, and then every change by its gain."""
    if not loader.what_if:
        return []
    rate = loader.samples_per_second
    unit, reference = ("samples/s", rate) if rate else ("times as fast", 1)
    unchanged = {"num_workers": loader.num_workers or 0}
    curves = []
    for setting in ("num_workers", "prefetch_factor"):
        points = [
            replace(_chart_point(prediction), name=str(value), flag="now" if prediction.change == unchanged else "")
            for prediction in loader.what_if
            if (value := prediction.change.get(setting)) is not None
        ]
        curves.append(LineChart(f"{unit} by {setting}", points, reference=reference))
    changes = _by_gain(prediction for prediction in loader.what_if if prediction.change != unchanged)
    dashed_line = f"the measured {units.number(rate)} samples/s" if rate else "now"
    return [
        SideBySide(curves),
        BarChart([_chart_point(prediction) for prediction in changes], reference),
        Hint(f"Bands and whiskers are the predictions' intervals, and the dashed line is {dashed_line}."),
        *_caveats(changes),
    ]


def source_blocks(loader: Loader, report: Report, manifest: Manifest | None) -> list[Block]:
    """Read the source of the loader's large stages, and of those that a finding names.

    The manifest tells when the run began, so that a file that was edited since can be pointed out.
    """
    if report.emulation is not None:  # An emulation runs none of the user's code.
        return []
    named = {finding.location for finding in report.findings if finding.loader == loader.name}
    blocks: list[Block] = []
    for stage in loader.stages:
        is_notable = stage.share >= _MIN_SOURCE_SHARE or stage.location in named
        if is_notable and stage.file and stage.line and len(blocks) < _MAX_SOURCES:
            excerpt = source_lines.read_excerpt(stage.file, stage.line, manifest.created if manifest else None)
            blocks.append(
                SourceLines(
                    name=stage.name,
                    location=stage.location,
                    share=stage.share,
                    first_line=excerpt.first_line,
                    marked_line=stage.line,
                    lines=excerpt.lines,
                    caution=excerpt.caution,
                )
            )
    return blocks


def _first_near_best(predictions: Sequence[Prediction]) -> Prediction:
    """Return the first prediction that gains nearly as much as any. Settings are listed from the smallest up."""
    best_speedup = max(prediction.speedup for prediction in predictions)
    return next(prediction for prediction in predictions if prediction.speedup >= NEARLY_BEST * best_speedup)


def _by_gain(predictions: Iterable[Prediction]) -> list[Prediction]:
    return sorted(predictions, key=lambda prediction: -prediction.speedup)


def _starred_change(prediction: Prediction) -> str:
    return describe_change(prediction) + (" *" if prediction.caveat else "")


def _caveats(predictions: Sequence[Prediction]) -> list[Block]:
    caveats = dict.fromkeys(prediction.caveat for prediction in predictions if prediction.caveat)
    return [Hint(f"* {caveat}") for caveat in caveats]


def _describe_interval(prediction: Prediction) -> str:
    return f"{units.number(prediction.low)} to {units.number(prediction.high)}"


def _chart_point(prediction: Prediction) -> Point:
    name, gain, rate = _starred_change(prediction), units.ratio(prediction.speedup), prediction.samples_per_second
    if rate is None:
        return Point(name, prediction.speedup, None, None, gain)
    label = f"{gain}, {units.number(rate)}/s ({_describe_interval(prediction)})"
    return Point(name, rate, prediction.low, prediction.high, label)
