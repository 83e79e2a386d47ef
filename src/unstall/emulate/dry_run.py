"""What a run of a workload will need, from arithmetic alone."""

from __future__ import annotations

import math
from collections.abc import Iterator

from unstall.capture.launcher import limits
from unstall.common import units, words
from unstall.common.errors import UsageError
from unstall.emulate import cautions, needs, schedule
from unstall.emulate.checkpoints import sizes as checkpoint_sizes
from unstall.emulate.config import writing
from unstall.emulate.config.compose import Composed
from unstall.emulate.config.workload import Workload
from unstall.emulate.data import limits as data_limits
from unstall.emulate.data import reading, sizes

_MLPERF_STEPS, _MLPERF_MEMORIES = 500, 5


def describe(composed: Composed, ranks: int | None) -> str:
    """The whole workload as YAML, and its needs as comments. Without `ranks`, for the fewest that it can have."""
    workload = composed.workload
    data_limits.check(workload.dataset)
    ranks = ranks or (checkpoint_sizes.least_ranks(workload) if workload.workflow.checkpoint else 1)
    lines = [f"On {units.count(ranks, 'accelerator')}:", *(f"  {line}" for line in _needs(workload, ranks))]
    lines += [f"Cannot run here: {sentence}" for sentence in needs.unavailable(workload)]
    lines += [f"Note: {note}" for note in (*composed.notes, *cautions.of_workload(workload, ranks))]
    comments = "\n".join("# " + words.printable(line) for line in lines)
    return f"{writing.dump(writing.tree_of(workload, with_defaults=True))}\n{comments}"


def _needs(workload: Workload, ranks: int) -> Iterator[str]:
    dataset, workflow = workload.dataset, workload.workflow
    if workflow.generate_data or workflow.train:
        splits = ("train", "valid") if workflow.generate_data else workload.read_splits
        files, size = sum(map(dataset.files, splits)), sum(sizes.dataset_bytes(dataset, split) for split in splits)
        state = "to be generated" if workflow.generate_data else "which must exist"
        yield f"Data: {units.count(files, f'{dataset.format} file')}, about {units.size(size)} in all, {state}."
    try:
        needs.check_ranks(workload, ranks)
    except UsageError as error:
        yield f"It would be refused: {error}"
        return
    if workflow.train:
        yield from _training(workload, ranks)
    if workflow.checkpoint:
        each, saves = checkpoint_sizes.total_bytes(workload, ranks), len(schedule.saves(workload, ranks))
        spread = units.count(checkpoint_sizes.file_count(workload, ranks), "file")
        yield (
            f"Checkpoints: {saves:,} to write and {len(schedule.loads(workload)):,} to read, each {units.size(each)} "
            f"in {spread}. They take {units.size(each * saves)}."
        )
    modules = [*dict.fromkeys(library.module for library in needs.libraries(workload)), *["mpi4py"] * (ranks > 1)]
    yield f"Libraries: {', '.join(modules) or 'none'}."


def _training(workload: Workload, ranks: int) -> Iterator[str]:
    dataset, batch, epochs = workload.dataset, workload.reader.batch_size, workload.train.epochs
    steps, seconds, each = (
        workload.planned_steps("train", ranks),
        workload.step_time("train").expected,
        sizes.sample_bytes(dataset),
    )
    yield (
        f"Training: {units.count(epochs, 'epoch')} of {units.count(steps, 'step')}, with "
        f"{units.count(workload.reader.read_threads, 'reader')} a rank, and {units.duration(epochs * steps * seconds)} "
        "of computation."
    )
    if seconds:
        rate = workload.metric.au * ranks * batch / seconds
        yield (
            f"For {100 * workload.metric.au:g}% utilisation the storage must deliver {units.number(rate)} samples/s, "
            f"or {units.size(round(rate * reading.bytes_per_sample(workload)))}/s."
        )
    if memory := limits.memory_bytes():
        least = max(_MLPERF_STEPS * batch * ranks, _MLPERF_MEMORIES * memory / max(each, 1))
        yield (
            f"With one host like this one, MLPerf's rules ask for at least "
            f"{units.count(math.ceil(least / dataset.num_samples_per_file), 'file')}."
        )
