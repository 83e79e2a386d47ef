"""Run the trials of one benchmark into its folder, and show how far they have come."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from rich import progress as rich_progress
from rich.console import Console

from unstall.benchmarking import summary
from unstall.benchmarking.figures import AnalysedTrial, TrialSummary, analyse_trial
from unstall.benchmarking.result import Benchmark
from unstall.benchmarking.trials import process, runner
from unstall.benchmarking.trials.job import TrialJob
from unstall.common import words
from unstall.runfile import layout
from unstall.runfile.benchmark_folder import read_trial
from unstall.runfile.folder import create_trial, write_atomically, write_trial
from unstall.runfile.results import MeasuredResult
from unstall.runfile.run import Manifest

# Without --repeat: the fewest rounds that give a usable interval, and then more while a comparison is still open.
MIN_ROUNDS = 3
MAX_ROUNDS = 40
MAX_EXTRA_SECONDS = 120
_BAR_COLUMNS = 20


@dataclass(frozen=True)
class Progress:
    """How far a benchmark has come."""

    trial_name: str
    finished_trials: int
    total_trials: int | None
    """None where the results decide how many there will be."""
    batches: int | None
    """The batches of the running trial, or None as it starts."""


class BenchSession:
    """One invocation of `bench` or `tune`: its trials, and the claimed folder that they write to."""

    def __init__(self, manifest: Manifest, folder: Path) -> None:
        self.folder = folder
        self.trials: list[TrialSummary] = []
        self.show_progress: Callable[[Progress], None] = lambda _: None
        self._trial_manifest = manifest
        self._manifest = replace(manifest, kind="benchmark")

    def run_trial(self, job: TrialJob, total_trials: int | None = None) -> AnalysedTrial:
        """Run one trial and analyse it. `total_trials` is only for the progress display."""
        finished = len(self.trials)

        def show_batches(batches: int | None) -> None:
            self.show_progress(Progress(job.trial.name, finished, total_trials, batches))

        show_batches(None)
        folder = create_trial(self.folder, replace(self._trial_manifest, io=bool(job.environment)), finished + 1)
        if job.trial.fresh:
            process.run_in_fresh_process(job, folder, show_batches)
        else:
            write_trial(folder, runner.run_trial(job, folder, heartbeat=[0]))
        analysed = analyse_trial(folder, read_trial(folder))
        self.trials.append(analysed.summary)
        return analysed

    def run_rounds(
        self, jobs: Sequence[TrialJob], rounds: int | None, is_conclusive: Callable[[list[MeasuredResult]], bool]
    ) -> None:
        """Run every job once in each round: for so many rounds, or else until the results are conclusive.

        Every other round goes backwards, so that a drift of the machine favours no job. One that fails is dropped.
        """
        remaining = [choose_process(job) for job in jobs]
        planned_rounds = rounds or MIN_ROUNDS
        for number in range(1, planned_rounds + 1):
            total_trials = len(self.trials) + len(remaining) * (planned_rounds - number + 1)
            remaining = self._run_round(remaining, number, total_trials)
        deadline = time.monotonic() + MAX_EXTRA_SECONDS
        for number in range(MIN_ROUNDS + 1, MAX_ROUNDS + 1) if rounds is None else ():
            if not remaining or time.monotonic() > deadline:
                break
            if is_conclusive(summary.build_results(self._manifest, self.trials)):
                break
            remaining = self._run_round(remaining, number, None)

    def mark_finished(self) -> None:
        """Record that no trial is missing from the folder."""
        write_atomically(self.folder / layout.FINISHED, b"")

    def report(self) -> Benchmark:
        """Return the report on the trials so far."""
        return summary.build_benchmark(self.folder, self._manifest, self.trials)

    def _run_round(self, jobs: list[TrialJob], number: int, total_trials: int | None) -> list[TrialJob]:
        """Run each job once, and return those that can be run again."""
        repeatable = []
        is_backwards = number % 2 == 0
        for job in reversed(jobs) if is_backwards else jobs:
            analysed = self.run_trial(replace(job, trial=replace(job.trial, repeat=number)), total_trials)
            is_used_up = job.is_prebuilt and callable(job.factory) and hasattr(job.factory(), "__next__")
            if not analysed.summary.trial.error and not is_used_up:
                repeatable.append(job)
        return repeatable[::-1] if is_backwards else repeatable


def choose_process(job: TrialJob) -> TrialJob:
    """Return the job as it is if it can have a fresh process, and otherwise marked to run in this one."""
    if not job.is_prebuilt and process.is_picklable(job):
        return job
    cause = "it was given as an object" if job.is_prebuilt else "its factory cannot be pickled"
    notes = [
        f"It ran in the calling process, because {cause}. Its repeats are not independent, and a hang is not caught."
    ]
    if job.environment:
        notes.append("File calls are recorded only in a process of its own.")
    return replace(job, environment={}, trial=replace(job.trial, fresh=False, notes=tuple(notes)))


@contextlib.contextmanager
def progress_display(enabled: bool) -> Iterator[Callable[[Progress], None]]:
    """Yield a function that shows progress on stderr: as a bar on a terminal, and as one line per trial in a log."""
    console = Console(stderr=True)
    if not enabled or not console.is_interactive:
        yield _log_trial_start if enabled else lambda _: None
        return
    with rich_progress.Progress(
        rich_progress.BarColumn(_BAR_COLUMNS),
        rich_progress.MofNCompleteColumn(),
        rich_progress.TimeElapsedColumn(),
        rich_progress.TextColumn("{task.description}", markup=False),
        console=console,
        auto_refresh=False,  # a thread of its own would compete with the loader
        transient=True,
        redirect_stdout=False,
    ) as bar:
        task = bar.add_task("", total=None)

        def draw(progress: Progress) -> None:
            label = words.printable(progress.trial_name)
            label += f": {progress.batches:,} batches" if progress.batches else ""
            bar.tasks[0].total = progress.total_trials  # `update` would take None for "unchanged"
            bar.update(task, description=label, completed=progress.finished_trials, refresh=True)

        yield draw


def _log_trial_start(progress: Progress) -> None:
    if progress.batches is None:
        total = "" if progress.total_trials is None else f"/{progress.total_trials}"
        name = words.printable(progress.trial_name)
        print(f"[{progress.finished_trials + 1}{total}] {name}", file=sys.stderr, flush=True)
