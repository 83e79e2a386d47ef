"""DLIO's formulas, from a rank's steps up to the whole job. Utilisation is a fraction of 1."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from unstall.emulate.config.workload import Excluded, Workload
from unstall.runfile.emulation import Block, Epoch, Transfer

MB, GB = 2**20, 2**30


@dataclass(frozen=True)
class Rates:
    """Of a block, an epoch or an evaluation. None when it has no step that counts."""

    utilisation: float | None = None
    samples_per_second: float | None = None


@dataclass(frozen=True)
class Spread:
    """A mean and its population standard deviation."""

    mean: float
    stdev: float


@dataclass(frozen=True)
class Moved:
    """One checkpoint, saved or loaded."""

    bytes: int
    seconds: float

    @property
    def bytes_per_second(self) -> float | None:
        """None if no time was measured."""
        return self.bytes / self.seconds if self.seconds > 0 else None


@dataclass(frozen=True, kw_only=True)
class Figures:
    """Of one rank or of the job: an entry for each epoch, evaluation or checkpoint, in order."""

    training: Sequence[Rates]
    evaluation: Sequence[Rates]
    read_bytes_per_second: Sequence[float | None]
    saves: Sequence[Moved]
    loads: Sequence[Moved]


def included(steps: int, planned: int, excluded: Excluded) -> range:
    """The positions in a block that count. As in DLIO, the end is measured against the steps planned for the epoch."""
    first = min(excluded.exclude_start_steps, steps)
    return range(first, max(first, min(steps, planned - excluded.exclude_end_steps)))


def of_training(block: Block, workload: Workload, ranks: int) -> Rates:
    """One block on one rank."""
    counted = included(len(block.proc), workload.planned_steps("train", ranks), workload.output.metric)
    seconds = _counted_seconds(block, counted)
    if seconds is None:
        return Rates()
    return Rates(_sum(block.compute, counted) / seconds, len(counted) * workload.reader.batch_size / seconds)


def of_evaluation(block: Block, workload: Workload, ranks: int) -> Rates:
    """One pass on one rank. Its samples/s leave no step out."""
    steps = len(block.proc)
    counted = included(steps, workload.planned_steps("valid", ranks), workload.output.metric)
    seconds = _counted_seconds(block, counted)
    return Rates(
        None if seconds is None else _sum(block.compute, counted) / seconds,
        steps * workload.reader.batch_size_eval / block.seconds if steps and block.seconds > 0 else None,
    )


def step_time(block: Block, workload: Workload, ranks: int) -> Spread | None:
    """The measured computation of the training steps that count."""
    counted = included(len(block.proc), workload.planned_steps("train", ranks), workload.output.metric)
    times = np.asarray(block.compute)[counted.start : counted.stop]
    return Spread(float(times.mean()), float(times.std())) if counted else None


def of_epoch(epoch: Epoch, workload: Workload, ranks: int) -> Rates:
    """On one rank: the mean of the blocks that have figures, weighted by their steps."""
    blocks = [(of_training(block, workload, ranks), len(block.proc)) for block in epoch.blocks]
    return Rates(
        _weighted((rates.utilisation, steps) for rates, steps in blocks),
        _weighted((rates.samples_per_second, steps) for rates, steps in blocks),
    )


def of_rank(epochs: Sequence[Epoch], workload: Workload, ranks: int) -> Figures:
    """All that the other ranks need to know of this one."""
    trained = [epoch for epoch in epochs if epoch.blocks]
    return Figures(
        training=[of_epoch(epoch, workload, ranks) for epoch in trained],
        evaluation=[of_evaluation(epoch.evaluation, workload, ranks) for epoch in epochs if epoch.evaluation],
        read_bytes_per_second=[_read_rate(epoch) for epoch in trained],
        saves=[moved(transfer) for epoch in epochs for transfer in epoch.saves],
        loads=[moved(transfer) for epoch in epochs for transfer in epoch.loads],
    )


def of_job(ranks: Sequence[Figures]) -> Figures:
    """Utilisation is averaged, rates and bytes are summed, and a checkpoint takes as long as its slowest rank."""
    return Figures(
        training=[_together(each) for each in zip(*(rank.training for rank in ranks), strict=True)],
        evaluation=[_together(each) for each in zip(*(rank.evaluation for rank in ranks), strict=True)],
        read_bytes_per_second=[
            _total(each) for each in zip(*(rank.read_bytes_per_second for rank in ranks), strict=True)
        ],
        saves=[_slowest(each) for each in zip(*(rank.saves for rank in ranks), strict=True)],
        loads=[_slowest(each) for each in zip(*(rank.loads for rank in ranks), strict=True)],
    )


def moved(transfer: Transfer) -> Moved:
    """One rank's part."""
    return Moved(transfer.bytes, transfer.seconds)


def spread(values: Iterable[float | None], scale: float = 1) -> Spread | None:
    """Over those that were measured."""
    known = [value * scale for value in values if value is not None]
    return Spread(float(np.mean(known)), float(np.std(known))) if known else None


def mean(values: Iterable[float | None], scale: float = 1) -> float | None:
    """Over those that were measured."""
    found = spread(values, scale)
    return found.mean if found else None


def _sum(values: Sequence[float], positions: range) -> float:
    return float(np.asarray(values)[positions.start : positions.stop].sum())


def _counted_seconds(block: Block, counted: range) -> float | None:
    left_out = _sum(block.proc, range(counted.start)) + _sum(block.proc, range(counted.stop, len(block.proc)))
    return block.seconds - left_out if counted and block.seconds > left_out else None


def _weighted(values: Iterable[tuple[float | None, int]]) -> float | None:
    known = [(value, weight) for value, weight in values if value is not None]
    return sum(value * weight for value, weight in known) / sum(weight for _, weight in known) if known else None


def _read_rate(epoch: Epoch) -> float | None:
    seconds = sum(block.seconds for block in epoch.blocks)
    return None if epoch.read_bytes is None or seconds <= 0 else epoch.read_bytes / seconds


def _total(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return sum(known) if len(known) == len(values) else None


def _together(ranks: Sequence[Rates]) -> Rates:
    busy = _total([rates.utilisation for rates in ranks])
    return Rates(None if busy is None else busy / len(ranks), _total([rates.samples_per_second for rates in ranks]))


def _slowest(ranks: Sequence[Moved]) -> Moved:
    return Moved(sum(part.bytes for part in ranks), max(part.seconds for part in ranks))
