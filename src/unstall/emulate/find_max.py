"""`--find-max`: find how many accelerators the storage can feed, by short runs with more and more of them."""

from __future__ import annotations

import contextlib
import functools
import importlib
import math
import os
from collections.abc import Callable
from dataclasses import replace
from statistics import fmean

import psutil

from unstall.capture.launcher.resources.machine import allowed_cores
from unstall.common.errors import UsageError
from unstall.common.page_cache import evict_file
from unstall.emulate import job, preflight
from unstall.emulate.config.workload import Excluded, Workload
from unstall.emulate.data.listing import FileList
from unstall.emulate.loaders import create_loader
from unstall.emulate.loaders.shard import Shard
from unstall.emulate.loop import StepRunner
from unstall.emulate.outputs import metrics
from unstall.emulate.ranks import Ranks, run_forked
from unstall.runfile.emulation import Attempt, Capacity, Limit

_ATTEMPT_SECONDS = 4
_MAX_RANKS_PER_CORE = 8  # A rank mostly sleeps, so a core can carry several.
# The batches that are prefetched at the start would flatter a short run. So its length is set in fills of that queue.
_WANTED_QUEUE_FILLS = 10
_MIN_QUEUE_FILLS = 3
_MIN_STEPS = 8


def find_capacity(workload: Workload, ranks: Ranks, max_ranks: int | None, say: Callable[[str], None]) -> Capacity:
    """Search for the capacity. Under MPI the attempts use some of its ranks, and otherwise forked processes."""
    workflow = replace(workload.workflow, train=True, evaluation=False, checkpoint=False, profiling=False)
    workload = replace(workload, workflow=workflow, train=replace(workload.train, total_training_steps=-1))
    ranks.run_on_all(lambda: _check_searchable(workload))
    preflight.check_workload(workload, ranks, ranks_in_use=1)
    for warning in preflight.workload_warnings(workload, ranks.size):
        say(warning)
    if workflow.generate_data:
        job.generate_data(workload, ranks, say, say)
    files = job.find_split_files(workload, ranks)["train"]
    if ranks.size > 1:
        rank_limit = min(max_ranks or ranks.size, ranks.size)
    else:
        rank_limit = max_ranks or _MAX_RANKS_PER_CORE * len(allowed_cores())
    dataset_limit = workload.steps("train", 1) // _min_steps(workload)
    attempts = []

    def keeps_busy(count: int) -> bool:
        attempts.append(attempt := _run_attempt(workload, files, ranks, count))
        say(f"With {count}: utilisation {attempt.utilisation:.1%}")
        return attempt.utilisation >= workload.metric.au

    accelerators = find_largest_passing(keeps_busy, min(rank_limit, dataset_limit))
    job.remove_data_unless_kept(workload, ranks)
    limit: Limit = "utilisation"
    if accelerators == rank_limit:
        limit = "ranks"
    elif accelerators == dataset_limit:
        limit = "dataset"
    elif not accelerators and _utilisation_without_reading(workload) < workload.metric.au:
        limit = "preprocessing"
    return Capacity(
        workload=workload.model.name,
        accelerators=accelerators,
        required_utilisation=workload.metric.au,
        limit=limit,
        attempts=tuple(attempts),
    )


def find_largest_passing(passes: Callable[[int], bool], maximum: int) -> int:
    """Return the largest count up to the maximum that passes, or 0. It doubles until one fails, and then bisects."""
    passed, failed = 0, maximum + 1
    while failed - passed > 1:
        count = min(max(2 * passed, 1), maximum) if failed > maximum else (passed + failed) // 2
        passed, failed = (count, failed) if passes(count) else (passed, count)
    return passed


def _check_searchable(workload: Workload) -> None:
    if not workload.train.computation_time.expected:
        raise UsageError("--find-max needs steps that take time. Set train.computation_time.")
    if workload.steps("train", 1) < (steps := _min_steps(workload)):
        files = math.ceil(steps * workload.reader.batch_size / workload.dataset.num_samples_per_file)
        raise UsageError(f"--find-max needs {steps} steps for each accelerator. Give each at least {files:,} files.")


def _utilisation_without_reading(workload: Workload) -> float:
    """Return the utilisation that preprocessing would allow if reading took no time."""
    reader, step_seconds = workload.reader, workload.train.computation_time.expected
    batch_seconds = reader.batch_size * (reader.preprocess_time.expected + reader.preprocess_cpu_time.expected)
    if not reader.read_threads:
        return step_seconds / (step_seconds + batch_seconds)
    return step_seconds / max(step_seconds, batch_seconds / reader.read_threads)


def _queue_length(workload: Workload) -> int:
    return max(workload.reader.read_threads, workload.reader.prefetch_size, 1)


def _min_steps(workload: Workload) -> int:
    return max(_MIN_QUEUE_FILLS * _queue_length(workload), _MIN_STEPS)


def _run_attempt(workload: Workload, files: FileList | None, ranks: Ranks, count: int) -> Attempt:
    queue_length, step_seconds = _queue_length(workload), workload.train.computation_time.expected
    wanted_steps = max(_WANTED_QUEUE_FILLS * queue_length, math.ceil(_ATTEMPT_SECONDS / step_seconds))
    shortened = replace(
        workload,
        train=replace(workload.train, total_training_steps=min(wanted_steps, workload.steps("train", count))),
        output=replace(workload.output, metric=Excluded(exclude_start_steps=queue_length)),
    )
    measure = functools.partial(_measure_rank, shortened, files)
    if ranks.size == 1:
        if workload.reader.data_loader == "pytorch":
            importlib.import_module("torch")  # The forked ranks then share one import.
        parts = run_forked(measure, count)
    else:
        one_per_host_in_turn = sorted(range(ranks.size), key=lambda rank: ranks.hosts[:rank].count(ranks.hosts[rank]))
        with ranks.abort_on_error():
            subset = ranks.subset(one_per_host_in_turn[:count])
            parts = [part for part in ranks.all_gather(measure(subset) if subset else None) if part]
    return Attempt(
        accelerators=count,
        utilisation=fmean(part.utilisation for part in parts),
        samples_per_second=sum(part.samples_per_second for part in parts),
        read_bytes_per_second=sum(part.read_bytes_per_second for part in parts),
        cpu_fraction=max(part.cpu_fraction for part in parts),
    )


def _measure_rank(workload: Workload, files: FileList | None, ranks: Ranks) -> Attempt:
    """Run one epoch, and return this rank's figures as those of a single accelerator."""
    shard = Shard(workload, "train", files, ranks.rank, ranks.size)
    _evict_from_page_cache(shard)
    with contextlib.closing(create_loader(shard)) as loader:
        runner = StepRunner(shard, loader, ranks)
        ranks.barrier()
        psutil.cpu_percent(percpu=True)
        block = runner.run_block(1, 0, runner.steps)
        percent_by_core = psutil.cpu_percent(percpu=True)
    rates = metrics.training_rates(block, workload, ranks.size)
    assert rates.utilisation is not None and rates.samples_per_second is not None
    return Attempt(
        accelerators=1,
        utilisation=rates.utilisation,
        samples_per_second=rates.samples_per_second,
        read_bytes_per_second=runner.read_bytes / block.seconds,
        cpu_fraction=fmean(percent_by_core[core] for core in allowed_cores() if core < len(percent_by_core)) / 100,
    )


def _evict_from_page_cache(shard: Shard) -> None:
    """Evict the rank's files, which an earlier attempt has left in the page cache."""
    if shard.files is None or not shard.files.store.is_local or not hasattr(os, "posix_fadvise"):
        return
    if shard.workload.reader.data_loader == "tensorflow":  # It deals the files to the ranks in its own way.
        numbers = set(range(shard.rank % len(shard.files), len(shard.files), shard.rank_count))
    else:
        per_file = shard.workload.dataset.num_samples_per_file
        numbers = {sample // per_file for batch in shard.batches(1, range(shard.steps)) for sample in batch}
    for number in numbers:
        evict_file(shard.files[number])
