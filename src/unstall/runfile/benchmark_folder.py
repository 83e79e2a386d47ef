"""Read the trials in a benchmark's folder."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from unstall.runfile import layout
from unstall.runfile.json_file import read_json
from unstall.runfile.masked import UniqueNames, mask_trial
from unstall.runfile.ownership import find_manifest, list_trial_folders
from unstall.runfile.reader import read_manifest, read_run
from unstall.runfile.run import Run
from unstall.runfile.trial import Trial


def is_benchmark(folder: Path) -> bool:
    """Return whether the folder was written by `bench` or `tune`, and so holds trials and no streams of its own."""
    return find_manifest(folder) is not None and read_manifest(folder).kind == "benchmark"


def finished_trial_folders(benchmark: Path) -> list[Path]:
    """Return the run folders of the trials that have ended, in the order in which they ran."""
    return [folder for folder in list_trial_folders(benchmark) if (folder / layout.TRIAL).exists()]


def read_trials(benchmark: Path) -> dict[Path, Trial]:
    """Return the trials that have ended, by folder. Configurations whose masked names are alike are numbered."""
    names = UniqueNames()
    return {folder: read_trial(folder, names) for folder in finished_trial_folders(benchmark)}


def read_trial(folder: Path, names: UniqueNames | None = None) -> Trial:
    """Return the record of the trial in this folder, with its secrets masked."""
    return mask_trial(read_json(folder / layout.TRIAL, Trial), names or UniqueNames())


def read_trial_run(folder: Path, trial: Trial) -> Run:
    """Return the run of a trial, with its loader named as the trial is, even where `read_trials` added a number."""
    run = read_run(folder)
    unnumbered_name = trial.name.rpartition(" #")[0]
    for stream in run.streams:
        for source_id, source in stream.sources.items():
            if source.name == unnumbered_name:
                stream.sources[source_id] = replace(source, name=trial.name)
    return run
