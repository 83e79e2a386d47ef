"""Reduce the run of one trial to figures that are small enough to keep, and to those that a history stores."""

from __future__ import annotations

from collections.abc import Mapping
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
from unstall.analysis.what_if.costs import step_cpu_use
from unstall.benchmarking.memory import TrialMemory, advise_on_memory
from unstall.benchmarking.result import DetailedSpan, MemoryAdvice, Repeat, SpanWithInterval
from unstall.runfile.benchmark_folder import read_trial_run
from unstall.runfile.results import (
    BATCH_RATE,
    BUILT_IN_METRICS,
    FIRST_BATCH,
    OVERALL_RATE,
    PEAK_MEMORY,
    STEADY_RATE,
    MeasuredResult,
    ProcessFigures,
    StageCost,
)
from unstall.runfile.run import Manifest, Run
from unstall.runfile.trial import Setting, Trial, TrialPhase

_SETTINGS = ("batch_size", "num_workers", "prefetch_factor", "persistent_workers", "pin_memory", "in_order", "shuffled")
_MIN_STAGE_SHARE = 0.002  # smaller stages are sampling noise, and would only bloat a history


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
        run_id=identify_run(run),
        host=next((stream.process.host for stream in run.streams), None),
        seconds=resources.run_seconds(run),
        memory=resources.memory_use(run),
        cpu=resources.cpu_use(run),
        io=resources.io_totals(run),
        versions=library_versions(run),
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
        loader_settings=loader_settings(profile),
        shuffled=profile.source.shuffled,
        observation=msgspec.structs.replace(summarize_process(profile, values), repeat=trial.repeat),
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


def start_result(
    manifest: Manifest, name: str, session_id: str, host: str | None = None, versions: Mapping[str, str] | None = None
) -> MeasuredResult:
    """Return a result with the labels and the machine of a manifest, and no observations yet."""
    system, _, rest = manifest.platform.partition(" ")
    release, _, architecture = rest.rpartition(" ")
    return MeasuredResult(
        name=name,
        session_id=session_id,
        kind=manifest.kind,
        observations=(),
        metrics=BUILT_IN_METRICS,
        created=manifest.created,
        commit=manifest.git_commit,
        scenario=manifest.scenario,
        tags=manifest.tags,
        versions={"python": manifest.python, "unstall": manifest.unstall, system: release, **(versions or {})},
        machine={
            "host": host,
            "cpu": manifest.cpu,
            "architecture": architecture,
            "cores": manifest.cores,
            "cpu_limit": manifest.cpu_limit,
            "memory_gib": manifest.memory_limit_bytes and round(manifest.memory_limit_bytes / 2**30),
        },
    )


def identify_run(run: Run) -> str:
    """Return a text that tells this run from every other, wherever its folder is moved."""
    return min((stream.name for stream in run.streams), default=run.manifest.created)


def library_versions(run: Run) -> dict[str, str]:
    """Return the versions of the libraries that the run's processes imported."""
    return {name: version for stream in run.streams for name, version in stream.versions.items()}


def loader_settings(profile: LoaderProfile) -> dict[str, Setting]:
    """Return the loader's settings that are known, such as `batch_size`."""
    return {name: value for name in _SETTINGS if (value := getattr(profile.source, name)) is not None}


def speed_values(loader: Loader) -> dict[str, float | None]:
    """Return the loader's rates and waits, by metric name."""
    return {
        STEADY_RATE.name: loader.steady.samples_per_second if loader.steady else None,
        OVERALL_RATE.name: loader.samples_per_second,
        BATCH_RATE.name: loader.batches_per_second,
        FIRST_BATCH.name: loader.first_batch_seconds,
        **{f"wait_{name}_seconds": getattr(loader.wait_percentiles, name, None) for name in ("p50", "p90", "p99")},
    }


def summarize_process(profile: LoaderProfile, more_values: Mapping[str, float | None]) -> ProcessFigures:
    """Return the figures of one process run. `more_values` adds to the loader's rates and waits, or replaces them."""
    loader = profile.loader
    stage_costs: dict[str, StageCost] = {}
    for stage in loader.stages:
        if stage.share >= _MIN_STAGE_SHARE:
            cost = stage_costs.get(stage.name, StageCost(0, stage.function, stage.location))
            seconds = stage.seconds / (loader.samples or loader.batches)
            stage_costs[stage.name] = msgspec.structs.replace(cost, seconds=cost.seconds + seconds)
    runnable_seconds = sum(stage.seconds - stage.blocked_seconds for stage in loader.stages)
    cpu_seconds = sum(stage.cpu_seconds for stage in loader.stages)
    wait_fraction = loader.wait_fraction or 0
    values = {**speed_values(loader), **more_values}
    return ProcessFigures(
        values={name: float(value) for name, value in values.items() if value is not None},
        stage_costs=stage_costs,
        cpu_share=wait_fraction * profile.loading_cpu_share + (1 - wait_fraction) * step_cpu_use(profile).on_cpu_share,
        core_speed=profile.core_speed,
        workers=loader.num_workers,
        core_wait_share=1 - cpu_seconds / runnable_seconds if runnable_seconds > 0 else 0,
    )
