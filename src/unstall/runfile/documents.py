"""Find and read the trials of a benchmark."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from unstall.runfile import layout, masked
from unstall.runfile.json_file import read_json
from unstall.runfile.ownership import find_manifest, list_trial_folders
from unstall.runfile.reader import read_manifest, read_run
from unstall.runfile.run import Run
from unstall.runfile.trial import Trial


def is_benchmark(folder: Path) -> bool:
    """Whether it holds trials, and no streams of its own."""
    return find_manifest(folder) is not None and read_manifest(folder).kind == "benchmark"


def trial_folders(benchmark: Path) -> list[Path]:
    """The runs of those trials that have ended, in order."""
    return [run for run in list_trial_folders(benchmark) if (run / layout.TRIAL).exists()]


def read_trials(benchmark: Path) -> dict[Path, Trial]:
    """Those that have ended, in order, by their folders. Configurations whose masked names are alike get numbers."""
    names = masked.Names()
    return {folder: read_trial(folder, names) for folder in trial_folders(benchmark)}


def read_trial(folder: Path, names: masked.Names | None = None) -> Trial:
    """What was asked of the run in this folder, and what its loop saw."""
    return masked.trial(read_json(folder / layout.TRIAL, Trial), names or masked.Names())


def read_run_of(folder: Path, trial: Trial) -> Run:
    """The trial's run. Its loader has the trial's name, also where `read_trials` has added a number to that."""
    run, unnumbered = read_run(folder), trial.name.rpartition(" #")[0]
    for stream in run.streams:
        stream.sources.update(
            {id_: replace(s, name=trial.name) for id_, s in stream.sources.items() if s.name == unnumbered}
        )
    return run
