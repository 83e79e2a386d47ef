"""The figures of one trial, small enough to keep once its run has been read."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from itertools import pairwise

from unstall.analysis import summary
from unstall.analysis.loaders import figures as loaders_figures
from unstall.analysis.loaders.figures import MAX_LISTED_EPOCHS, measure_span
from unstall.analysis.loaders.profile import LoaderProfile
from unstall.analysis.result import Cpu, Io, Loader, Memory, Report
from unstall.analysis.summary import profile_loaders
from unstall.analysis.system.resources import cpu_use, io_totals, memory_use, run_seconds
from unstall.benchmarking import memory
from unstall.benchmarking.gauges import Gauges
from unstall.benchmarking.result import MemoryAdvice, Rate, Repeat, Stretch
from unstall.comparison import observing
from unstall.comparison.result import Observation
from unstall.runfile.events import BatchSource
from unstall.runfile.run import Run
from unstall.runfile.trial import Mark, Trial

_COUNT_ADVICE = "Give --count-fn a function that counts them."


@dataclass(frozen=True, kw_only=True)
class Figures:
    """Of a trial that succeeded."""

    repeat: Repeat
    loader: Loader
    source: BatchSource
    observation: Observation
    advice: MemoryAdvice
    busy_note: str | None


@dataclass(frozen=True, kw_only=True)
class Measured:
    """It has `figures` unless its trial has an error."""

    trial: Trial
    identity: str
    host: str | None
    seconds: float | None
    memory: Memory
    cpu: Cpu
    io: Io
    versions: dict[str, str] = field(default_factory=dict)
    figures: Figures | None = None


def observed_in(trial: Trial, run: Run) -> LoaderProfile | None:
    """The loader that the trial drove, and not one that its factory used along the way."""
    ours = (one for one in profile_loaders(run, trial.warmup_batches) if one.source.role == "train")
    return next((one for one in ours if one.loader.name == trial.name and one.loader.batches), None)


def diagnosed(trial: Trial, run: Run) -> Report:
    """The report with findings and predictions, which take some tenths of a second."""
    return summary.analyse(run, list(filter(None, [observed_in(trial, run)])), _COUNT_ADVICE)


def measure(trial: Trial, run: Run, observed: LoaderProfile | None) -> Measured:
    """`observed` is what `observed_in` gives."""
    if trial.error is None and (observed is None or not trial.epochs):
        trial = replace(trial, error="Its batches were not recorded. Mend the cause that the warning gave.")
    elif trial.error is None and observed is not None and observed.loader.samples == 0:
        trial = replace(trial, error="Every batch was empty. Check the loader's data, or give --count-fn.")
    return Measured(
        trial=trial,
        identity=observing.identity_of(run),
        host=next((stream.process.host for stream in run.streams), None),
        seconds=run_seconds(run),
        memory=memory_use(run),
        cpu=cpu_use(run),
        io=io_totals(run),
        versions=observing.versions(run),
        figures=None if trial.error or observed is None else _figures(trial, run, observed),
    )


def _figures(trial: Trial, run: Run, observed: LoaderProfile) -> Figures:
    gauges, timeline, loader = Gauges(run, trial), observed.batch_times, observed.loader
    warm = loader.warmup.batches if loader.warmup else 0

    def stretch(first: int, last: int, opening: Mark, closing: Mark) -> Stretch:
        middle = min(max(warm, first), last)
        return Stretch(
            **vars(measure_span(timeline, first, last)),
            warmup=measure_span(timeline, first, middle) if middle > first else None,
            steady=Rate(**vars(measure_span(timeline, middle, last))) if last > middle else None,
            wait_percentiles=loaders_figures.percentiles(timeline.wait[middle:last]) if last > middle else None,
            peak_memory_bytes=gauges.peak(opening.start, closing.end),
            average_memory_bytes=gauges.average(opening.start, closing.end),
            cache=gauges.cache(opening, closing),
        )

    bounds = pairwise([*timeline.epoch_starts.tolist(), loader.batches])
    marks = trial.epochs[:MAX_LISTED_EPOCHS]
    whole = stretch(0, loader.batches, trial.dataset or trial.loader or marks[0], trial.epochs[-1])
    repeat = Repeat(
        **vars(replace(whole, average_memory_bytes=gauges.average(marks[0].start, trial.epochs[-1].end))),
        number=trial.repeat,
        first_batch_seconds=loader.first_batch_seconds,
        epochs=tuple(stretch(*bound, mark, mark) for bound, mark in zip(bounds, marks, strict=False)),
        dataset_build=gauges.build(trial.dataset),
        loader_build=gauges.build(trial.loader),
    )
    return Figures(
        repeat=repeat,
        loader=replace(loader, epochs=()),
        source=observed.source,
        observation=observing.of_trial(trial, repeat, observed),
        advice=memory.advise(trial, observed, gauges),
        busy_note=observed.host.busy_note,
    )
