"""What a rank measures, and DLIO's formulas that turn it into the figures of a block, an epoch and the whole job.

Durations are seconds, `start` and `end` are seconds since 1970, and utilisation is a fraction of 1.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from unstall.emulate.config.workload import Split, Workload

MB, GB = 2**20, 2**30  # DLIO's units are binary.


@dataclass(frozen=True, kw_only=True)
class Block:
    """One rank's steps between two checkpoints, or in one evaluation. Each sequence has an entry for every step."""

    start: float
    seconds: float
    """The wall time, including the waits at barriers."""
    first_step: int
    """The first step's position in the epoch, from 0."""
    step_offsets: Sequence[float]
    """The seconds from `start` to each step."""
    load: Sequence[float]
    compute: Sequence[float]
    proc: Sequence[float]
    """DLIO's name for a step's whole time: `load` plus `compute`."""


@dataclass(frozen=True, kw_only=True)
class CheckpointTransfer:
    """One rank's part in saving or loading one checkpoint."""

    number: int
    """The number of the block before it, or without training its own number, from 1."""
    start: float
    seconds: float
    bytes: int


@dataclass(frozen=True, kw_only=True)
class Epoch:
    """One epoch on one rank. A run that only checkpoints has a single epoch without blocks."""

    number: int
    start: float
    seconds: float
    """The wall time without the evaluation."""
    end: float
    blocks: tuple[Block, ...] = ()
    evaluation: Block | None = None
    saves: tuple[CheckpointTransfer, ...] = ()
    loads: tuple[CheckpointTransfer, ...] = ()
    read_bytes: int | None = None
    """The bytes that were really read for the training steps."""


@dataclass(frozen=True)
class Rates:
    """The figures of a block, an epoch or an evaluation. They are None if every step is excluded."""

    utilisation: float | None = None
    samples_per_second: float | None = None


@dataclass(frozen=True)
class MeanAndStdev:
    """A mean and its population standard deviation."""

    mean: float
    stdev: float


@dataclass(frozen=True)
class TransferRate:
    """The size of a checkpoint, and the time that saving or loading it took."""

    bytes: int
    seconds: float

    @property
    def bytes_per_second(self) -> float | None:
        return self.bytes / self.seconds if self.seconds > 0 else None


@dataclass(frozen=True, kw_only=True)
class Metrics:
    """The figures of one rank or of the job, with an entry for each epoch, evaluation or checkpoint in order."""

    training: Sequence[Rates]
    evaluation: Sequence[Rates]
    read_bytes_per_second: Sequence[float | None]
    saves: Sequence[TransferRate]
    loads: Sequence[TransferRate]


def training_rates(block: Block, workload: Workload, ranks: int) -> Rates:
    """Return one rank's figures for a block. Excluded steps count in neither the work nor the time."""
    return _counted_rates(block, workload, "train", ranks)


def evaluation_rates(block: Block, workload: Workload, ranks: int) -> Rates:
    """Return one rank's figures for an evaluation. As in DLIO, its samples/s exclude no step."""
    samples = len(block.proc) * workload.reader.batch_size_eval
    samples_per_second = samples / block.seconds if samples and block.seconds > 0 else None
    return Rates(_counted_rates(block, workload, "valid", ranks).utilisation, samples_per_second)


def epoch_rates(epoch: Epoch, workload: Workload, ranks: int) -> Rates:
    """Return one rank's mean over the epoch's blocks that have figures, weighted by their steps."""
    blocks = [(training_rates(block, workload, ranks), len(block.proc)) for block in epoch.blocks]
    return Rates(
        _weighted_mean((rates.utilisation, steps) for rates, steps in blocks),
        _weighted_mean((rates.samples_per_second, steps) for rates, steps in blocks),
    )


def measured_step_time(block: Block, workload: Workload, ranks: int) -> MeanAndStdev | None:
    """Return the computation time of the training steps that are not excluded."""
    times = np.asarray(block.compute)[_counted_steps(block, workload, "train", ranks)]
    return MeanAndStdev(float(times.mean()), float(times.std())) if len(times) else None


def rank_metrics(epochs: Sequence[Epoch], workload: Workload, ranks: int) -> Metrics:
    """Reduce a rank's epochs to the few figures that the other ranks need."""
    trained = [epoch for epoch in epochs if epoch.blocks]
    return Metrics(
        training=[epoch_rates(epoch, workload, ranks) for epoch in trained],
        evaluation=[evaluation_rates(epoch.evaluation, workload, ranks) for epoch in epochs if epoch.evaluation],
        read_bytes_per_second=[_read_rate(epoch) for epoch in trained],
        saves=[TransferRate(save.bytes, save.seconds) for epoch in epochs for save in epoch.saves],
        loads=[TransferRate(load.bytes, load.seconds) for epoch in epochs for load in epoch.loads],
    )


def job_metrics(ranks: Sequence[Metrics]) -> Metrics:
    """Combine the ranks: average utilisation, add up rates and bytes, and time a checkpoint by its slowest rank."""
    read_rates = zip(*(rank.read_bytes_per_second for rank in ranks), strict=True)
    return Metrics(
        training=[_combine_rates(epoch) for epoch in zip(*(rank.training for rank in ranks), strict=True)],
        evaluation=[_combine_rates(epoch) for epoch in zip(*(rank.evaluation for rank in ranks), strict=True)],
        read_bytes_per_second=[_sum_if_all_measured(epoch) for epoch in read_rates],
        saves=[_combine_transfers(parts) for parts in zip(*(rank.saves for rank in ranks), strict=True)],
        loads=[_combine_transfers(parts) for parts in zip(*(rank.loads for rank in ranks), strict=True)],
    )


def mean_and_stdev(values: Iterable[float | None], scale: float = 1) -> MeanAndStdev | None:
    """Summarise the scaled values that were measured, or return None if none was."""
    measured = [value * scale for value in values if value is not None]
    return MeanAndStdev(float(np.mean(measured)), float(np.std(measured))) if measured else None


def mean(values: Iterable[float | None], scale: float = 1) -> float | None:
    """Return the mean of the scaled values that were measured, or None if none was."""
    summary = mean_and_stdev(values, scale)
    return summary.mean if summary else None


def _counted_steps(block: Block, workload: Workload, split: Split, ranks: int) -> slice:
    """Return the steps of a block that count. As in DLIO, the end is measured against the epoch's planned steps."""
    steps, excluded = len(block.proc), workload.output.metric
    first = min(excluded.exclude_start_steps, steps)
    return slice(first, max(first, min(steps, workload.planned_steps(split, ranks) - excluded.exclude_end_steps)))


def _counted_rates(block: Block, workload: Workload, split: Split, ranks: int) -> Rates:
    counted, proc = _counted_steps(block, workload, split, ranks), np.asarray(block.proc)
    steps = counted.stop - counted.start
    seconds = block.seconds - float(proc[: counted.start].sum() + proc[counted.stop :].sum())
    if not steps or seconds <= 0:
        return Rates()
    compute_seconds = float(np.asarray(block.compute)[counted].sum())
    return Rates(compute_seconds / seconds, steps * workload.reader.batch(split) / seconds)


def _weighted_mean(values_and_weights: Iterable[tuple[float | None, int]]) -> float | None:
    measured = [(value, weight) for value, weight in values_and_weights if value is not None]
    if not measured:
        return None
    return sum(value * weight for value, weight in measured) / sum(weight for _, weight in measured)


def _read_rate(epoch: Epoch) -> float | None:
    seconds = sum(block.seconds for block in epoch.blocks)
    return None if epoch.read_bytes is None or seconds <= 0 else epoch.read_bytes / seconds


def _sum_if_all_measured(values: Sequence[float | None]) -> float | None:
    return None if None in values else sum(value for value in values if value is not None)


def _combine_rates(ranks: Sequence[Rates]) -> Rates:
    utilisation_sum = _sum_if_all_measured([rates.utilisation for rates in ranks])
    samples_per_second = _sum_if_all_measured([rates.samples_per_second for rates in ranks])
    return Rates(None if utilisation_sum is None else utilisation_sum / len(ranks), samples_per_second)


def _combine_transfers(ranks: Sequence[TransferRate]) -> TransferRate:
    return TransferRate(sum(part.bytes for part in ranks), max(part.seconds for part in ranks))
