"""Find how many accelerators the storage can feed, by short runs with more and more of them."""

from __future__ import annotations

import contextlib
import functools
import importlib
import math
from collections.abc import Callable
from dataclasses import replace
from statistics import fmean
from typing import NamedTuple

import psutil

from unstall.benchmarking.trials import page_cache
from unstall.capture.launcher import limits
from unstall.common.errors import UsageError
from unstall.emulate import cautions, dataset, forked, job
from unstall.emulate.config.workload import Excluded, Workload
from unstall.emulate.data import generation
from unstall.emulate.data.listing import Files
from unstall.emulate.loaders.share import Share, loader_for
from unstall.emulate.outputs import figures
from unstall.emulate.ranks import Ranks
from unstall.emulate.steps import Stepper
from unstall.runfile.emulation import Attempt, Capacity, Limit

_SECONDS = 4
_RANKS_PER_CORE = 8
# Batches that are read ahead at the start would flatter a short run, so its steps are counted in turns of that queue.
_TURNS, _MIN_TURNS, _MIN_STEPS = 10, 3, 8


class _Part(NamedTuple):
    utilisation: float
    samples_per_second: float
    read_bytes_per_second: float
    cpu_fraction: float


def find(workload: Workload, ranks: Ranks, most: int | None, say: Callable[[str], None]) -> Capacity:
    """Collective. Under MPI the attempts use some of its ranks, and otherwise processes on this host."""
    workload = _only_training(workload)
    ranks.agree(lambda: _check(workload))
    job.check(workload, ranks, fewest=1)
    for caution in cautions.of_workload(workload, ranks.size):
        say(caution)
    if workload.workflow.generate_data:
        with ranks.failing_together():
            dataset.generate(workload, ranks, say, say)
    files = dataset.find(workload, ranks)["train"]
    offered = min(most or ranks.size, ranks.size) if ranks.size > 1 else most or _RANKS_PER_CORE * len(limits.cores())
    possible = workload.steps("train", 1) // _least_steps(workload)
    attempts = []

    def feeds(count: int) -> bool:
        attempts.append(attempt := _attempt(workload, files, ranks, count))
        say(f"With {count}: utilisation {attempt.utilisation:.1%}")
        return attempt.utilisation >= workload.metric.au

    fed = largest(feeds, min(offered, possible))
    if not workload.dataset.keep_files:
        ranks.from_first(lambda: generation.remove(workload))
    limit: Limit = "ranks" if fed == offered else "dataset" if fed == possible else "utilisation"
    if not fed and _best_utilisation(workload) < workload.metric.au:
        limit = "preprocessing"
    return Capacity(
        workload=workload.model.name,
        accelerators=fed,
        required_utilisation=workload.metric.au,
        limit=limit,
        attempts=tuple(attempts),
    )


def largest(passes: Callable[[int], bool], most: int) -> int:
    """The last count up to `most` that passes, by doubling and then halving; 0 if none does."""
    good, bad = 0, most + 1
    while bad - good > 1:
        count = min(max(2 * good, 1), most) if bad > most else (good + bad) // 2
        good, bad = (count, bad) if passes(count) else (good, count)
    return good


def _only_training(workload: Workload) -> Workload:
    workflow = replace(workload.workflow, train=True, evaluation=False, checkpoint=False, profiling=False)
    return replace(workload, workflow=workflow, train=replace(workload.train, total_training_steps=-1))


def _check(workload: Workload) -> None:
    if not workload.train.computation_time.expected:
        raise UsageError("--find-max needs steps that take time. Set train.computation_time.")
    if workload.steps("train", 1) < (least := _least_steps(workload)):
        files = math.ceil(least * workload.reader.batch_size / workload.dataset.num_samples_per_file)
        raise UsageError(f"--find-max needs {least} steps for each accelerator. Give each at least {files:,} files.")


def _best_utilisation(workload: Workload) -> float:
    """If reading took no time at all."""
    reader, step = workload.reader, workload.train.computation_time.expected
    work = reader.batch_size * (reader.preprocess_time.expected + reader.preprocess_cpu_time.expected)
    return step / (max(step, work / reader.read_threads) if reader.read_threads else step + work)


def _queue(workload: Workload) -> int:
    return max(workload.reader.read_threads, workload.reader.prefetch_size, 1)


def _least_steps(workload: Workload) -> int:
    return max(_MIN_TURNS * _queue(workload), _MIN_STEPS)


def _attempt(workload: Workload, files: Files | None, ranks: Ranks, count: int) -> Attempt:
    wanted = max(_TURNS * _queue(workload), math.ceil(_SECONDS / workload.train.computation_time.expected))
    steps = min(wanted, workload.steps("train", count))
    excluded = Excluded(exclude_start_steps=_queue(workload))
    short = replace(
        workload,
        train=replace(workload.train, total_training_steps=steps),
        output=replace(workload.output, metric=excluded),
    )
    measure = functools.partial(_measure, short, files)
    if ranks.size == 1:
        if workload.reader.data_loader == "pytorch":
            importlib.import_module("torch")  # once, and shared
        parts = forked.run(measure, count)
    else:
        # One from each host in turn.
        by_turn = sorted(range(ranks.size), key=lambda rank: ranks.hosts[:rank].count(ranks.hosts[rank]))
        with ranks.failing_together():
            some = ranks.some(by_turn[:count])
            parts = [part for part in ranks.all_gather(some and measure(some)) if part]
    return Attempt(
        accelerators=count,
        utilisation=fmean(part.utilisation for part in parts),
        samples_per_second=sum(part.samples_per_second for part in parts),
        read_bytes_per_second=sum(part.read_bytes_per_second for part in parts),
        cpu_fraction=max(part.cpu_fraction for part in parts),
    )


def _measure(workload: Workload, files: Files | None, ranks: Ranks) -> _Part:
    share = Share(workload, "train", files, ranks.rank, ranks.size)
    _evict(share)
    with contextlib.closing(loader_for(share)) as loader:
        stepper = Stepper(share, loader, ranks)
        ranks.barrier()
        psutil.cpu_percent(percpu=True)
        block = stepper.block(1, 0, stepper.steps)
        busy = psutil.cpu_percent(percpu=True)
    rates = figures.of_training(block, workload, ranks.size)
    assert rates.utilisation is not None and rates.samples_per_second is not None
    cpu = fmean(busy[core] for core in limits.cores() if core < len(busy)) / 100
    return _Part(rates.utilisation, rates.samples_per_second, stepper.read_bytes / block.seconds, cpu)


def _evict(share: Share) -> None:
    """Take the rank's files out of the page cache, where an earlier attempt has left them."""
    if share.files is None or not share.files.store.is_local:
        return
    order, per_file = share.order(), share.workload.dataset.num_samples_per_file
    if share.workload.reader.data_loader == "tensorflow":  # it deals out the files in its own way
        numbers = set(range(share.rank % len(share.files), len(share.files), share.ranks))
    else:
        numbers = {sample // per_file for batch in order.batches(1, range(order.steps)) for sample in batch}
    for number in numbers:
        page_cache.evict(share.files[number])
