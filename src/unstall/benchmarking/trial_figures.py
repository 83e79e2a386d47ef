"""Reduce the run of one trial to figures that are small enough to keep while the other trials are read."""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import msgspec

from unstall.analysis.loaders import figures as loader_figures
from unstall.analysis.loaders.figures import MAX_LISTED_EPOCHS, measure_span
from unstall.analysis.loaders.profile import LoaderProfile
from unstall.analysis.result import Cpu, Io, Loader, Memory
from unstall.analysis.summary import profile_loaders
from unstall.analysis.system import resources
from unstall.benchmarking import comparable
from unstall.benchmarking.memory import TrialMemory, advise_on_memory
from unstall.benchmarking.result import DetailedSpan, MemoryAdvice, Repeat, SpanWithInterval
from unstall.runfile.benchmark_folder import read_trial_run
from unstall.runfile.results import PEAK_MEMORY, ProcessFigures
from unstall.runfile.run import Run
from unstall.runfile.trial import Setting, Trial, TrialPhase


@dataclass(frozen=True, kw_only=True)
class TrialFigures:
    """What a successful trial measured of its loader."""

    repeat: Repeat
    loader: Loader
    loader_settings: dict[str, Setting]
    shuffled: bool | None
    observation: ProcessFigures
    memory_advice: MemoryAdvice
    busy_machine_note: str | None


@dataclass(frozen=True, kw_only=True)
class TrialSummary:
    """One trial that has ended. It has `figures` unless the trial has an error."""

    trial: Trial
    folder: Path
    run_id: str
    host: str | None
    seconds: float | None
    memory: Memory
    cpu: Cpu
    io: Io
    versions: dict[str, str]
    figures: TrialFigures | None


class AnalysedTrial(NamedTuple):
    """The summary of a trial, and the full profile of its loader unless it failed."""

    summary: TrialSummary
    profile: LoaderProfile | None


def analyse_trial(folder: Path, trial: Trial) -> AnalysedTrial:
    """Read and analyse the run of a trial. One that recorded no samples counts as failed."""
    run = read_trial_run(folder, trial)
    profile = None if trial.error else find_trial_loader(trial, run)
    if trial.error is None and (profile is None or not trial.epochs):
        trial = replace(trial, error="Its batches were not recorded. Mend the cause that the warning gave.")
    elif profile is not None and profile.loader.samples == 0:
        trial = replace(trial, error="Every batch was empty. Check the loader's data, or give --count-fn.")
    summary = TrialSummary(
        trial=trial,
        folder=folder,
        run_id=comparable.identify_run(run),
        host=next((stream.process.host for stream in run.streams), None),
        seconds=resources.run_seconds(run),
        memory=resources.memory_use(run),
        cpu=resources.cpu_use(run),
        io=resources.io_totals(run),
        versions=comparable.library_versions(run),
        figures=None if trial.error or profile is None else _measure_figures(trial, run, profile),
    )
    return AnalysedTrial(summary, profile)


def find_trial_loader(trial: Trial, run: Run) -> LoaderProfile | None:
    """Return the profile of the loader that the trial iterated over, and not of one that its factory used."""
    for profile in profile_loaders(run, trial.warmup_batches):
        if profile.source.role == "train" and profile.loader.name == trial.name and profile.loader.batches:
            return profile
    return None


def _measure_figures(trial: Trial, run: Run, profile: LoaderProfile) -> TrialFigures:
    usage = next((stream.usage for stream in run.streams if len(stream.usage)), run.streams[0].usage)
    memory = TrialMemory(usage, trial)
    repeat = _measure_repeat(trial, profile, memory)
    values: dict[str, float | None] = {}
    costs = {name: cost for name, cost in (("dataset", repeat.dataset_build), ("loader", repeat.loader_build)) if cost}
    values |= {f"{name}_seconds": cost.seconds for name, cost in costs.items()}
    values |= {f"{name}_memory_bytes": cost.peak_memory_bytes for name, cost in costs.items()}
    values[PEAK_MEMORY.name] = repeat.peak_memory_bytes
    values |= {"average_memory_bytes": repeat.average_memory_bytes, "data_bytes": trial.data_bytes}
    return TrialFigures(
        repeat=repeat,
        loader=replace(profile.loader, epochs=()),
        loader_settings=comparable.loader_settings(profile),
        shuffled=profile.source.shuffled,
        observation=msgspec.structs.replace(comparable.summarize_process(profile, values), repeat=trial.repeat),
        memory_advice=advise_on_memory(trial, profile, memory),
        busy_machine_note=profile.host.busy_note,
    )


def _measure_repeat(trial: Trial, profile: LoaderProfile, memory: TrialMemory) -> Repeat:
    times, loader = profile.batch_times, profile.loader
    warmup_batches = loader.warmup.batches if loader.warmup else 0

    def measure(start: int, end: int, first_phase: TrialPhase, last_phase: TrialPhase) -> DetailedSpan:
        steady_start = min(max(warmup_batches, start), end)
        has_steady = end > steady_start
        return DetailedSpan(
            **vars(measure_span(times, start, end)),
            warmup=measure_span(times, start, steady_start) if steady_start > start else None,
            steady=SpanWithInterval(**vars(measure_span(times, steady_start, end))) if has_steady else None,
            wait_percentiles=loader_figures.percentiles(times.wait[steady_start:end]) if has_steady else None,
            peak_memory_bytes=memory.peak(first_phase.start, last_phase.end),
            average_memory_bytes=memory.average(first_phase.start, last_phase.end),
            cache=memory.cache_state(first_phase, last_phase),
        )

    first_epoch, last_epoch = trial.epochs[0], trial.epochs[-1]
    epochs = zip(
        pairwise([*times.epoch_starts.tolist(), loader.batches]), trial.epochs[:MAX_LISTED_EPOCHS], strict=False
    )
    # The peak includes the factories, and the average covers only the iteration.
    whole = measure(0, loader.batches, trial.dataset or trial.loader or first_epoch, last_epoch)
    return Repeat(
        **vars(replace(whole, average_memory_bytes=memory.average(first_epoch.start, last_epoch.end))),
        number=trial.repeat,
        first_batch_seconds=loader.first_batch_seconds,
        epochs=tuple(measure(start, end, phase, phase) for (start, end), phase in epochs),
        dataset_build=memory.factory_cost(trial.dataset),
        loader_build=memory.factory_cost(trial.loader),
    )
