"""When a workload evaluates, saves checkpoints and loads them. Epochs and steps count from 1."""

from __future__ import annotations

import itertools
from typing import NamedTuple

from unstall.common.errors import UsageError
from unstall.emulate.config.workload import Workload

_MAX_SAVES = 10**6  # The checks before a run hold a list of all of them.


class CheckpointId(NamedTuple):
    """The epoch and the step that name a checkpoint."""

    epoch: int
    step: int

    @property
    def folder_name(self) -> str:
        return f"global_epoch{self.epoch}_step{self.step}"


def epoch_numbers(workload: Workload) -> range:
    """Return the numbers of the epochs. A run that only checkpoints has one."""
    if workload.workflow.train:
        return range(1, workload.train.epochs + 1)
    return range(1, 2) if workload.only_checkpoints else range(0)


def evaluates_after(workload: Workload, epoch: int) -> bool:
    settings = workload.evaluation
    return workload.workflow.evaluation and _is_due(epoch, settings.eval_after_epoch, settings.epochs_between_evals)


def checkpoint_steps(workload: Workload, epoch: int, ranks: int) -> range:
    """Return the steps that name an epoch's checkpoints. One at the epoch's end is named after the step to come."""
    settings = workload.checkpoint
    if not workload.workflow.checkpoint:
        return range(0)
    if workload.only_checkpoints:
        return range(1, settings.num_checkpoints_write + 1)
    steps, interval = workload.planned_steps("train", ranks), settings.steps_between_checkpoints
    if interval > 0:
        return range(interval, steps + 1, interval)
    if interval < 0 and _is_due(epoch, settings.checkpoint_after_epoch, settings.epochs_between_checkpoints):
        return range(steps + 1, steps + 2)
    return range(0)


def planned_saves(workload: Workload, ranks: int) -> list[CheckpointId]:
    """Return every checkpoint that the run writes. Raise UsageError if there are too many."""
    epochs = epoch_numbers(workload)
    due = (CheckpointId(epoch, step) for epoch in epochs for step in checkpoint_steps(workload, epoch, ranks))
    saves = list(itertools.islice(due, _MAX_SAVES + 1))
    if len(saves) > _MAX_SAVES:
        raise UsageError(f"That is over {_MAX_SAVES:,} checkpoints. Raise checkpoint.steps_between_checkpoints.")
    return saves


def planned_loads(workload: Workload) -> list[CheckpointId]:
    """Return every checkpoint that the run reads. Only a run without training reads any."""
    count = workload.checkpoint.num_checkpoints_read if workload.only_checkpoints else 0
    return [CheckpointId(1, step) for step in range(1, count + 1)]


def _is_due(epoch: int, first_epoch: int, interval: int) -> bool:
    return epoch >= first_epoch and (epoch - first_epoch) % max(interval, 1) == 0
