"""Turn the profile of a loader into the figures that are compared and stored in a history."""

from __future__ import annotations

from collections.abc import Mapping

from msgspec.structs import replace

from unstall.analysis.loaders.profile import LoaderProfile
from unstall.analysis.result import Loader
from unstall.analysis.what_if.costs import step_cpu_use
from unstall.runfile.results import (
    BATCH_RATE,
    BUILT_IN_METRICS,
    FIRST_BATCH,
    OVERALL_RATE,
    STEADY_RATE,
    MeasuredResult,
    ProcessFigures,
    StageCost,
)
from unstall.runfile.run import Manifest, Run
from unstall.runfile.trial import Setting

_SETTINGS = ("batch_size", "num_workers", "prefetch_factor", "persistent_workers", "pin_memory", "in_order", "shuffled")
_MIN_STAGE_SHARE = 0.002  # smaller stages are sampling noise, and would only bloat a history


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
            stage_costs[stage.name] = replace(cost, seconds=cost.seconds + seconds)
    runnable_seconds = sum(stage.seconds - stage.blocked_seconds for stage in loader.stages)
    cpu_seconds = sum(stage.cpu_seconds for stage in loader.stages)
    wait_fraction = loader.wait_fraction or 0
    values = {**speed_values(loader), **more_values}
    return ProcessFigures(
        values={name: float(value) for name, value in values.items() if value is not None},
        stage_costs=stage_costs,
        cpu_share=wait_fraction * profile.loading_cpu_share + (1 - wait_fraction) * step_cpu_use(profile)[0],
        core_speed=profile.core_speed,
        workers=loader.num_workers,
        core_wait_share=1 - cpu_seconds / runnable_seconds if runnable_seconds > 0 else 0,
    )
