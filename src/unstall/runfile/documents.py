"""Find and read the trials of a benchmark."""

from __future__ import annotations

from pathlib import Path

from unstall.model.trial import Trial
from unstall.runfile import layout, ownership
from unstall.runfile.json_document import read_document
from unstall.runfile.reader import read_manifest


def is_benchmark(folder: Path) -> bool:
    """Whether it holds trials, and no streams of its own."""
    return ownership.manifest_of(folder) is not None and read_manifest(folder).kind == "benchmark"


def trial_folders(benchmark: Path) -> list[Path]:
    """The runs of those trials that have ended, in order."""
    return [run for run in ownership.trial_folders(benchmark) if (run / layout.TRIAL).exists()]


def read_trial(folder: Path) -> Trial:
    """What was asked of the run in this folder, and what its loop saw."""
    return read_document(folder / layout.TRIAL, Trial)
