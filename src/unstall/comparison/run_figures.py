"""Reduce a profiled run to the one result by which it is compared: that of its training loader."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from unstall.analysis import coverage, ending, groups, presence, ranks, resources, roles, summary
from unstall.analysis.groups import Group
from unstall.analysis.observed import Observed
from unstall.benchmarking import comparable
from unstall.common import units
from unstall.runfile.results import (
    EMULATION_METRICS,
    PEAK_MEMORY,
    STEADY_RATE,
    THROUGHPUTS,
    MeasuredResult,
    ProcessFigures,
    StageCost,
)
from unstall.runfile.run import Role, Run

_STEP_STAGE = "training step"
_POOLED_KEY = "training"
_NOTABLE_UNCOUNTED_SHARE = 0.25  # of the batches; leaving out more could change the comparison, so a note says so
_WAIT_METRICS = ("wait_p50_seconds", "wait_p90_seconds", "wait_p99_seconds", "wait_fraction")


class _Pool(NamedTuple):
    """The loaders of one rank that count as its training loader, with the largest first."""

    loaders: list[Group]
    note: str | None


def summarize_run(run: Run) -> MeasuredResult:
    """Return the figures of the training loader: the summed rates of all ranks, and the longest waits of any.

    Memory is that of the whole program.
    """
    loader_groups, pool_note = _pool_training_loaders(run)
    profiles = summary.observe(run, found=loader_groups)
    session_id = comparable.identify_run(run)
    emulated = {
        metric.name: value
        for metric in EMULATION_METRICS
        if (value := getattr(run.emulation, metric.name, None)) is not None
    }
    if run.emulation is not None and not profiles:  # a workload that only writes checkpoints
        result = comparable.start_result(run.manifest, run.emulation.workload, session_id)
        return replace(result, observations=(ProcessFigures(values=emulated),))
    if not profiles or not profiles[0].loader.batches:
        result = comparable.start_result(run.manifest, "no loader", session_id)
        return replace(result, error="No loader was seen in this run.")
    main, memory, world_size = profiles[0], resources.memory(run), ranks.world_size(run)
    by_rank = {
        profile.loader.rank: profile
        for profile in reversed(profiles)
        if profile.loader.role == main.loader.role and profile.loader.batches
    }
    missing_ranks = tuple(sorted({*coverage.missing_ranks(by_rank.keys(), world_size), *ranks.missing(run)}))
    memory_values = {PEAK_MEMORY.name: memory.peak_bytes, "average_memory_bytes": memory.average_bytes}
    figures = comparable.summarize_process(main, {**memory_values, **_combine_ranks(run, list(by_rank.values()))})
    step = StageCost(float(main.timeline.step.sum()) / (main.loader.samples or main.loader.batches))
    figures = replace(figures, values=figures.values | emulated, stage_costs={**figures.stage_costs, _STEP_STAGE: step})
    notes = [
        ending.cut_off(run),
        f"Its figures cover {coverage.shortfall(missing_ranks, world_size)}." if missing_ranks else None,
        pool_note,
        ending.changed_command(run),
        next(filter(None, (ranks.rivals_note(profile.group) for profile in by_rank.values())), None),
    ]
    versions = comparable.library_versions(run)
    return replace(
        comparable.start_result(run.manifest, main.loader.name, session_id, main.loader.host, versions),
        observations=(figures,),
        settings={"command": " ".join(run.manifest.command), "ranks": len(by_rank), **comparable.loader_settings(main)},
        notes=tuple(filter(None, notes)),
        missing_ranks=missing_ranks,
    )


def _combine_ranks(run: Run, profiles: list[Observed]) -> dict[str, float | None]:
    """Return the job's rates and waits, given each rank's loader. A rate that one rank lacks is unknown."""
    rank_values = [
        {**comparable.speed_values(loader), "wait_fraction": (loader.steady or loader).wait_fraction}
        for loader in (profile.loader for profile in profiles)
    ]

    def known(name: str) -> list[float]:
        return [value for values in rank_values if (value := values[name]) is not None]

    combined: dict[str, float | None] = {name: max(known(name), default=None) for name in _WAIT_METRICS}
    for metric in THROUGHPUTS:
        rates, shares = known(metric.name), presence.shares(run, profiles, is_steady=metric is STEADY_RATE)
        is_complete = len(rates) == len(profiles)
        combined[metric.name] = sum(rate * share for rate, share in zip(rates, shares, strict=True)) if is_complete else None
    return combined


def _pool_training_loaders(run: Run) -> tuple[list[Group], str | None]:
    """Return the run's loaders with those that train one after another merged, and a note on what was merged.

    Otherwise a run that makes a new loader for each stage of training would be compared by a few of its batches.
    """
    loaders = groups.gather(run)
    role_by_loader = roles.assign(loaders)
    by_rank: dict[int, list[Group]] = {}
    for loader in loaders:
        if role_by_loader[loader] != "eval" and loader.count() and not roles.is_background(loader):
            by_rank.setdefault(loader.source.rank, []).append(loader)
    pools = {
        rank: _choose_pool(candidates, role_by_loader)
        for rank, candidates in sorted(by_rank.items())
        if any(role_by_loader[loader] == "train" for loader in candidates)
    }
    note = next((pool.note for pool in pools.values() if pool.note), None)
    if all(len(pool.loaders) == 1 for pool in pools.values()):
        return loaders, note
    pooled_keys = {
        (rank, key, loader.evaluates): _POOLED_KEY
        for rank, pool in pools.items()
        for loader in pool.loaders
        for key in loader.keys
    }
    loaders = groups.gather(run, pooled_keys)
    for loader in loaders:
        if loader.source.key == _POOLED_KEY:
            largest = pools[loader.source.rank].loaders[0]
            loader.source = dataclasses.replace(largest.source, key=_POOLED_KEY, role="train")
    return loaders, note


def _choose_pool(loaders: Sequence[Group], role_by_loader: dict[Group, Role]) -> _Pool:
    main = max((loader for loader in loaders if role_by_loader[loader] == "train"), key=Group.count)
    # A loader that feeds the same steps as the main one is already part of its pace.
    separate = [main, *(loader for loader in loaders if loader is not main and not roles.alternates(main, loader))]
    pooled = [loader for loader in separate if role_by_loader[loader] == "train"]
    all_batches = sum(map(Group.count, separate))
    is_guess = not main.trains and main.source.role is None
    if is_guess and 2 * sum(map(Group.count, pooled)) < all_batches:
        pooled = separate
    pooled_batches = sum(map(Group.count, pooled))
    covered = main.source.name + (f" and {units.count(len(pooled) - 1, 'more loader')}" if len(pooled) > 1 else "")
    if all_batches - pooled_batches >= _NOTABLE_UNCOUNTED_SHARE * all_batches:
        return _Pool(
            pooled,
            f"Its figures cover {covered}: {pooled_batches:,} of the {all_batches:,} batches that may be for training. "
            'If the others are, wrap their loaders in unstall.watch(loader, role="train").',
        )
    return _Pool(pooled, f"Its figures cover {covered}, taken as one." if len(pooled) > 1 else None)
