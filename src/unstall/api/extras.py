"""Read what a page shows besides a report's figures: the run's batches and stacks, and the source lines."""

from __future__ import annotations

import calendar
import time
from dataclasses import dataclass, replace
from pathlib import Path

from unstall.analysis.result import Report
from unstall.analysis.summary import profile_loaders
from unstall.analysis.timeline.views import view
from unstall.analysis.timeline.views.records import Extras
from unstall.benchmarking import measured
from unstall.benchmarking.result import Benchmark
from unstall.common import units
from unstall.common.errors import RunFileError
from unstall.report.html import choosing
from unstall.runfile import documents, reader, source_lines
from unstall.runfile.run import Manifest


@dataclass(frozen=True)
class Origin:
    """Where a report came from. The streams' names tell its run from one that has replaced it."""

    folder: Path
    manifest: Manifest
    streams: frozenset[str]


def gather(report: Report, origin: Origin | None) -> Extras:
    """If the folder has gone or changed, the page says so and makes do with the report."""
    manifest = origin.manifest if origin else None
    try:
        if isinstance(report, Benchmark):
            manifest, extras = reader.read_manifest(Path(report.path)), _of_benchmark(report)
        else:
            extras = _of_run(origin) if origin else Extras(missing="This report was not loaded from a folder.")
    except RunFileError as error:
        extras = Extras(missing=str(error))
    began = _began(manifest) if manifest else None
    places = {(s.file, s.line) for one in choosing.in_full(report) for s in choosing.at_fault(one, report)}
    excerpts = {(file, line): source_lines.read(file, line, began) for file, line in places if file and line}
    return replace(extras, excerpts=excerpts, about=_about(manifest) if manifest else "")


def _of_run(origin: Origin) -> Extras:
    run = reader.read_run(origin.folder)
    if not origin.streams <= {stream.name for stream in run.streams}:
        return Extras(missing="The folder holds another run by now. Load it again.")
    return Extras(views={"": view.of_run(run, profile_loaders(run))})


def _of_benchmark(benchmark: Benchmark) -> Extras:
    shown = {one.name for one in choosing.in_full(benchmark)}
    wanted = {(one.name, choosing.typical(one).number) for one in benchmark.loaders if one.name in shown}
    views = {}
    for folder, trial in documents.read_trials(Path(benchmark.path)).items():
        if (trial.name, trial.repeat) in wanted:
            run = documents.read_run_of(folder, trial)
            views[trial.name] = view.of_run(run, list(filter(None, [measured.observed_in(trial, run)])), len(wanted))
    return Extras(views=views)


def _began(manifest: Manifest) -> float | None:
    """The end of the second that the manifest names."""
    try:
        return calendar.timegm(time.strptime(manifest.created, "%Y-%m-%dT%H:%M:%SZ")) + 1
    except ValueError:
        return None


def _about(manifest: Manifest) -> str:
    facts = (
        manifest.created.replace("T", " ").replace("Z", " UTC"),
        manifest.git_commit and f"commit {manifest.git_commit[:10]}",
        f"Python {manifest.python}",
        manifest.cpu,
        manifest.cores and units.count(manifest.cores, "core"),
    )
    return f"Recorded {', '.join(fact for fact in facts if fact)}."
