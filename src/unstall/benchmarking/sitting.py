"""One benchmark folder, filled trial by trial."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from unstall.analysis.loaders.profile import LoaderProfile
from unstall.benchmarking import driver, loading, process, summary
from unstall.benchmarking.job import Job
from unstall.benchmarking.measured import Measured
from unstall.benchmarking.result import Benchmark
from unstall.comparison import gating
from unstall.runfile import documents, layout
from unstall.runfile import folder as folders
from unstall.runfile.folder import write_atomically
from unstall.runfile.run import Manifest

# Unless told how often: so many rounds, and then more while some comparison is open and there is time.
MIN_ROUNDS, MAX_ROUNDS, MORE_ROUNDS_SECONDS = 3, 40, 120
_IN_PROCESS = "It ran in the calling process, because {}. Its repeats are not independent, and a hang is not caught."


@dataclass(frozen=True)
class Progress:
    """`done` of `total` trials have ended, and the one named has had `batches` so far."""

    name: str
    done: int
    total: int | None
    """None where the results decide how many there will be."""
    batches: int | None
    """None as it starts."""


class Sitting:
    """One invocation of `bench` or `tune`: its trials, and the claimed folder that they write to."""

    def __init__(self, manifest: Manifest, folder: Path) -> None:
        self._of_trial, self._manifest = manifest, replace(manifest, kind="benchmark")
        self.show: Callable[[Progress], None] = lambda _: None
        self.folder = folder
        self.trials: list[tuple[Measured, Path]] = []

    def measure(self, job: Job, total: int | None = None) -> tuple[Measured, LoaderProfile | None]:
        """Run one trial, of `total` in all."""
        done = len(self.trials)

        def show(batches: int | None) -> None:
            self.show(Progress(job.trial.name, done, total, batches))

        show(None)
        folder = folders.create_trial(self.folder, replace(self._of_trial, io=bool(job.variables)), done + 1)
        if job.trial.fresh:
            process.run(job, folder, show)
        else:
            folders.write_trial(folder, driver.drive(job, folder, [0]))
        one, observed = loading.trial_in(folder, documents.read_trial(folder))
        self.trials.append((one, folder))
        return one, observed

    def run_rounds(self, jobs: list[Job], repeat: int | None) -> None:
        """Every other round goes backwards, so that a drift favours no side. A job that fails is not run again."""
        waiting, rounds, deadline = [placed(job) for job in jobs], 0, 0.0
        while waiting and (rounds < (repeat or MIN_ROUNDS) or (not repeat and self._needs_more(rounds, deadline))):
            rounds += 1
            left = (repeat or MIN_ROUNDS) - rounds + 1
            total = len(self.trials) + len(waiting) * left if left > 0 else None
            for job in waiting[:: 1 if rounds % 2 else -1]:
                one, _ = self.measure(replace(job, trial=replace(job.trial, repeat=rounds)), total)
                if one.trial.error or (job.live and hasattr(job.factory(), "__next__")):  # type: ignore[operator]
                    waiting = [other for other in waiting if other is not job]
            deadline = time.monotonic() + MORE_ROUNDS_SECONDS if rounds == MIN_ROUNDS else deadline

    def finish(self) -> None:
        """Mark that no trial is missing."""
        write_atomically(self.folder / layout.FINISHED, b"")

    def report(self) -> Benchmark:
        """On the trials so far."""
        return loading.report(self.folder, self._manifest, self.trials)

    def _needs_more(self, rounds: int, deadline: float) -> bool:
        if rounds >= MAX_ROUNDS or time.monotonic() > deadline:
            return False
        return not gating.is_settled(summary.results(self._manifest, [one for one, _ in self.trials]))


def placed(job: Job) -> Job:
    """The job, marked if it cannot have a process of its own."""
    if not job.live and process.can_send(job):
        return job
    note = _IN_PROCESS.format("it was given as an object" if job.live else "its factory cannot be pickled")
    notes = (note, *["File calls are recorded only in a process of its own."] * bool(job.variables))
    return replace(job, variables={}, trial=replace(job.trial, fresh=False, notes=notes))
