"""Reduce a run or a trial to the figures that are compared."""

from __future__ import annotations

import operator
from dataclasses import replace

from unstall.analysis.batches.grouping import shared_rank_note
from unstall.analysis.loaders.profile import LoaderProfile, participation_shares
from unstall.analysis.result import Loader
from unstall.analysis.summary import profile_loaders
from unstall.analysis.system import ranks
from unstall.analysis.system import ranks as system_ranks
from unstall.analysis.system.attempts import changed_command_note, incomplete_reason
from unstall.analysis.system.ranks import describe_missing_ranks, unrecorded_ranks
from unstall.analysis.system.resources import memory_use
from unstall.analysis.what_if.costs import step_cpu_use
from unstall.benchmarking.result import Repeat
from unstall.comparison import pooling
from unstall.comparison.result import (
    BATCHES,
    CHECKPOINTS,
    DATASET_MEMORY,
    FIRST_BATCH,
    LOADER_MEMORY,
    OVERALL,
    PEAK_MEMORY,
    STEADY,
    THROUGHPUTS,
    Cost,
    Metric,
    Observation,
    Result,
)
from unstall.runfile.events import BatchSource
from unstall.runfile.run import Manifest, Run
from unstall.runfile.trial import Setting, Trial

STEP = "training step"
_EMULATED = (
    *CHECKPOINTS,
    Metric("read_bytes_per_second", "B/s", "higher"),
    Metric("utilisation", "", "higher"),
)
METRICS = (
    *(STEADY, OVERALL, BATCHES, FIRST_BATCH, PEAK_MEMORY, DATASET_MEMORY, LOADER_MEMORY),
    *(Metric(f"{name}_seconds", "s", "lower") for name in ("wait_p50", "wait_p90", "wait_p99", "dataset", "loader")),
    *(Metric("average_memory_bytes", "B", "lower"), Metric("data_bytes", "B", "lower")),
    Metric("wait_fraction", "", "lower"),
    *_EMULATED,
)
_SETTINGS = ("batch_size", "num_workers", "prefetch_factor", "persistent_workers", "pin_memory", "in_order", "shuffled")
_MIN_SHARE = 0.002
_WAITS = ("wait_p50_seconds", "wait_p90_seconds", "wait_p99_seconds", "wait_fraction")


def of_trial(trial: Trial, repeat: Repeat, observed: LoaderProfile) -> Observation:
    """Memory is above the baseline."""
    builds = [
        (name, build) for name, build in (("dataset", repeat.dataset_build), ("loader", repeat.loader_build)) if build
    ]
    more: dict[str, float | None] = {f"{name}_seconds": build.seconds for name, build in builds}
    more |= {f"{name}_memory_bytes": build.peak_memory_bytes for name, build in builds}
    memory = {PEAK_MEMORY.name: repeat.peak_memory_bytes, "average_memory_bytes": repeat.average_memory_bytes}
    observation = _observation(observed, {**more, **memory, "data_bytes": trial.data_bytes})
    return replace(observation, repeat=trial.repeat)


def of_run(run: Run) -> Result:
    """Of its training loader: the rates of all ranks added up, and the longest waits. Memory is the whole program's."""
    found, pooled = pooling.training_as_one(run)
    loaders, identity = profile_loaders(run, recordings=found), identity_of(run)
    emulated = {m.name: value for m in _EMULATED if (value := getattr(run.emulation, m.name, None)) is not None}
    if run.emulation is not None and not loaders:
        only_checkpoints = result(run.manifest, run.emulation.workload, identity, None, {})
        return replace(only_checkpoints, observations=(Observation(values=emulated),))
    if not loaders or not loaders[0].loader.batches:
        return replace(result(run.manifest, "no loader", identity, None, {}), error="No loader was seen in this run.")
    main, memory = loaders[0], memory_use(run)
    alike = [one for one in loaders if one.loader.role == main.loader.role and one.loader.batches]
    on_rank = {one.loader.rank: one for one in reversed(alike)}
    world_size = ranks.world_size(run)
    missing = tuple(sorted({*system_ranks.missing_ranks(on_rank.keys(), world_size), *unrecorded_ranks(run)}))
    partial = f"Its figures cover {describe_missing_ranks(missing, world_size)}." if missing else None
    rivals = next(filter(None, (shared_rank_note(one.recording) for one in on_rank.values())), None)
    more = {PEAK_MEMORY.name: memory.peak_bytes, "average_memory_bytes": memory.average_bytes}
    observation = _observation(main, {**more, **_over_ranks(run, list(on_rank.values()))})
    step = Cost(float(main.batch_times.step.sum()) / (main.loader.samples or main.loader.batches))
    return replace(
        result(run.manifest, main.loader.name, identity, main.loader.host, versions(run)),
        observations=(
            replace(observation, values=observation.values | emulated, costs={**observation.costs, STEP: step}),
        ),
        settings={"command": " ".join(run.manifest.command), "ranks": len(on_rank), **settings(main.source)},
        notes=tuple(filter(None, [incomplete_reason(run), partial, pooled, changed_command_note(run), rivals])),
        missing_ranks=missing,
    )


def _over_ranks(run: Run, observed: list[LoaderProfile]) -> dict[str, float | None]:
    """Return the job's rates and waits, given each rank's loader. A rate that one rank lacks is unknown."""
    loaders = [one.loader for one in observed]
    each = [{**_figures(one), "wait_fraction": (one.steady or one).wait_fraction} for one in loaders]
    known = {name: [value for one in each if (value := one[name]) is not None] for name in each[0]}
    rates: dict[str, float | None] = {}
    for metric in THROUGHPUTS:
        shares, values = participation_shares(run, observed, is_steady=metric is STEADY), known[metric.name]
        rates[metric.name] = sum(map(operator.mul, values, shares)) if len(values) == len(each) else None
    return rates | {name: max(known[name], default=None) for name in _WAITS}


def result(manifest: Manifest, name: str, sitting: str, host: str | None, libraries: dict[str, str]) -> Result:
    """One with no observations yet."""
    system, _, rest = manifest.platform.partition(" ")
    release, _, architecture = rest.rpartition(" ")
    return Result(
        name=name,
        sitting=sitting,
        kind=manifest.kind,
        observations=(),
        metrics=METRICS,
        created=manifest.created,
        commit=manifest.git_commit,
        scenario=manifest.scenario,
        tags=manifest.tags,
        versions={"python": manifest.python, "unstall": manifest.unstall, system: release, **libraries},
        machine={
            "host": host,
            "cpu": manifest.cpu,
            "architecture": architecture,
            "cores": manifest.cores,
            "cpu_limit": manifest.cpu_limit,
            "memory_gib": manifest.memory_limit_bytes and round(manifest.memory_limit_bytes / 2**30),
        },
    )


def identity_of(run: Run) -> str:
    """What tells it from every other run, wherever its folder is moved."""
    return min((stream.name for stream in run.streams), default=run.manifest.created)


def versions(run: Run) -> dict[str, str]:
    """Of the libraries that its consumers imported."""
    return {name: version for stream in run.streams for name, version in stream.versions.items()}


def settings(source: BatchSource) -> dict[str, Setting]:
    """Those of the loader that are known."""
    return {name: value for name in _SETTINGS if (value := getattr(source, name)) is not None}


def _figures(loader: Loader) -> dict[str, float | None]:
    return {
        STEADY.name: loader.steady.samples_per_second if loader.steady else None,
        OVERALL.name: loader.samples_per_second,
        BATCHES.name: loader.batches_per_second,
        FIRST_BATCH.name: loader.first_batch_seconds,
        **{f"wait_{name}_seconds": getattr(loader.wait_percentiles, name, None) for name in ("p50", "p90", "p99")},
    }


def _observation(observed: LoaderProfile, more: dict[str, float | None]) -> Observation:
    loader = observed.loader
    values = _figures(loader) | more
    costs: dict[str, Cost] = {}
    runnable = sum(stage.seconds - stage.blocked_seconds for stage in loader.stages)
    waiting = loader.wait_fraction or 0
    for stage in (stage for stage in loader.stages if stage.share >= _MIN_SHARE):
        seconds = stage.seconds / (loader.samples or loader.batches)
        known = costs.get(stage.name, Cost(0, stage.function, stage.location))
        costs[stage.name] = replace(known, seconds=known.seconds + seconds)
    return Observation(
        values={name: float(value) for name, value in values.items() if value is not None},
        costs=costs,
        cpu_share=waiting * observed.loading_cpu_share + (1 - waiting) * step_cpu_use(observed)[0],
        core_speed=observed.core_speed,
        workers=loader.num_workers,
        crowded=1 - sum(s.cpu_seconds for s in loader.stages) / runnable if runnable > 0 else 0,
    )
