"""When a workload evaluates, saves and loads. Epochs and steps count from 1."""

from __future__ import annotations

import itertools

from unstall.common.errors import UsageError
from unstall.emulate.config.workload import Workload

_MAX_SAVES = 10**6


def evaluates(workload: Workload, epoch: int) -> bool:
    """Whether an evaluation follows the epoch."""
    plan = workload.evaluation
    return workload.workflow.evaluation and _is_due(epoch, plan.eval_after_epoch, plan.epochs_between_evals)


def saves_in(workload: Workload, epoch: int, ranks: int) -> range:
    """The steps that name an epoch's checkpoints. One at its end is named after the step that would come next."""
    plan = workload.checkpoint
    if not workload.workflow.checkpoint:
        return range(0)
    if workload.only_checkpoints:
        return range(1, plan.num_checkpoints_write + 1)
    steps, interval = workload.planned_steps("train", ranks), plan.steps_between_checkpoints
    if interval > 0:
        return range(interval, steps + 1, interval)
    is_due = interval < 0 and _is_due(epoch, plan.checkpoint_after_epoch, plan.epochs_between_checkpoints)
    return range(steps + 1, steps + 1 + is_due)


def epochs(workload: Workload) -> range:
    """A run that only checkpoints has one."""
    return range(1, 1 + (workload.train.epochs if workload.workflow.train else workload.only_checkpoints))


def saves(workload: Workload, ranks: int) -> list[tuple[int, int]]:
    """The epoch and step of each. Raises UsageError if there are too many."""
    due = ((epoch, step) for epoch in epochs(workload) for step in saves_in(workload, epoch, ranks))
    found = list(itertools.islice(due, _MAX_SAVES + 1))
    if len(found) > _MAX_SAVES:
        raise UsageError(f"That is over {_MAX_SAVES:,} checkpoints. Raise checkpoint.steps_between_checkpoints.")
    return found


def loads(workload: Workload) -> list[tuple[int, int]]:
    """The same. Checkpoints are read back only without training."""
    return [(1, step + 1) for step in range(workload.checkpoint.num_checkpoints_read * workload.only_checkpoints)]


def _is_due(epoch: int, first: int, interval: int) -> bool:
    return epoch >= first and (epoch - first) % max(interval, 1) == 0
