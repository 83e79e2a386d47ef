"""Read a benchmark folder, one trial at a time."""

from __future__ import annotations

from pathlib import Path

from unstall.analysis.loaders.profile import LoaderProfile
from unstall.benchmarking import measured, summary
from unstall.benchmarking.measured import Measured
from unstall.benchmarking.result import Benchmark
from unstall.comparison.result import Result
from unstall.runfile import documents, layout
from unstall.runfile.reader import read_manifest
from unstall.runfile.run import Manifest
from unstall.runfile.trial import Trial


def load(folder: Path) -> Benchmark:
    """Finished, stopped or still growing."""
    return report(folder, read_manifest(folder), _trials(folder))


def results(folder: Path) -> list[Result]:
    """For comparing."""
    return summary.results(read_manifest(folder), [one for one, _ in _trials(folder)])


def report(folder: Path, manifest: Manifest, trials: list[tuple[Measured, Path]]) -> Benchmark:
    """One repeat of each configuration is read again, for its findings."""
    every, folder_of = [one for one, _ in trials], {id(one): path for one, path in trials}
    typical = filter(None, map(summary.typical, summary.by_name(every).values()))
    diagnoses = {
        one.trial.name: measured.diagnosed(one.trial, documents.read_run_of(folder_of[id(one)], one.trial))
        for one in typical
    }
    return summary.report(
        manifest, every, diagnoses, finished=(folder / layout.FINISHED).exists(), path=str(folder.absolute())
    )


def trial_in(folder: Path, trial: Trial) -> tuple[Measured, LoaderProfile | None]:
    """One that has ended: its figures, and its loader unless it failed."""
    run = documents.read_run_of(folder, trial)
    observed = None if trial.error else measured.observed_in(trial, run)
    return measured.measure(trial, run, observed), observed


def _trials(folder: Path) -> list[tuple[Measured, Path]]:
    return [(trial_in(path, trial)[0], path) for path, trial in documents.read_trials(folder).items()]
