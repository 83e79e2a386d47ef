"""A workload that costs what a recorded run's training loader did, with none of its data, names or paths."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from unstall.analysis.findings.rules.storage import open_file_counts, sum_reads
from unstall.analysis.loaders.profile import LoaderProfile
from unstall.analysis.stages.totals import DEFAULT_COLLATE, HAND_OFF
from unstall.analysis.summary import profile_loaders
from unstall.analysis.system.ranks import missing_ranks_note
from unstall.analysis.what_if.costs import step_cpu_use
from unstall.common import units
from unstall.common.errors import UsageError
from unstall.emulate.config.workload import Dataset, Model, Reader, Time, Train, Workflow, Workload
from unstall.runfile.run import Run

if TYPE_CHECKING:
    from unstall.runfile.run import RowArray

_MAX_EPOCHS = 10
_STEADY = 0.1  # a standard deviation below this part of the mean is left out
_NEGLIGIBLE = 0.02
_SHARD_SAMPLES = 8
# What the emulation's own read of a cached file takes.
_READ_SECONDS, _READ_SECONDS_A_BYTE = 20e-6, 0.15e-9


@dataclass(frozen=True)
class Imitation:
    """`remarks` tell its reader what it stands for."""

    workload: Workload
    remarks: tuple[str, ...]


def of(run: Run) -> Imitation:
    """Raises UsageError if the run shows too little."""
    loaders = profile_loaders(run)
    if not loaders or loaders[0].loader.verdict == "inconclusive" or not loaders[0].loader.samples:
        raise UsageError(
            "This run has no loader with enough counted batches to imitate. `unstall report` says what is missing."
        )
    main = loaders[0]
    loader, source = main.loader, main.source
    assert loader.samples is not None and loader.steady is not None
    ranks = sum(one.source.key == source.key and one.loader.role == loader.role for one in loaders)
    batch = max(round(loader.samples / loader.batches), 1)
    delivered = max(main.median_batch.bytes // max(main.median_batch.samples, 1), 1) if main.median_batch else 1
    reads = sum_reads(main)
    read = max(reads.read_bytes, reads.storage_bytes) / reads.batches / batch if reads else 0
    # The trainer's requests come through a pipe, and count as reads too.
    is_read = read > _NEGLIGIBLE * delivered and read * batch > 1000
    dataset, stay_open = _dataset(main, read if is_read else delivered, batch, ranks)
    from_storage = bool(reads and reads.storage_bytes > reads.read_bytes / 2)
    on_cpu, asleep = _preprocessing(main, batch, dataset.record_length_bytes, from_storage=from_storage)
    workers = (source.num_workers or 0) if main.recording.workers else 0
    step_on_cpu, step_cores, step_queued = step_cpu_use(main)
    steps = main.batch_times.step[loader.batches - loader.steady.batches :] * (1 - step_queued)
    workload = Workload(
        model=Model(name="profiled"),
        framework="pytorch",
        workflow=Workflow(generate_data=True),
        dataset=replace(dataset, data_folder="data/profiled", record_length_bytes_resize=delivered),
        reader=Reader(
            data_loader="pytorch" if source.library == "torch" else "builtin",
            batch_size=batch,
            read_threads=workers,
            prefetch_size=workers * source.prefetch or 2,
            sample_shuffle="seed" if source.shuffled else "off",
            read_type="memory" if stay_open else "on_demand",
            preprocess_cpu_time=on_cpu,
            preprocess_time=asleep,
        ),
        train=Train(
            epochs=min(loader.epoch_count, _MAX_EPOCHS),
            computation_time=_time(float(steps.mean()), _variation(steps)),
            computation_cores=round(cores, 2) if (cores := step_on_cpu * step_cores) > _STEADY else 0,
        ),
    )
    first, *others = _remarks(main, ranks, is_read=is_read, from_storage=from_storage)
    return Imitation(workload, (first, *filter(None, [missing_ranks_note(run)]), *others))


def _dataset(main: LoaderProfile, size: float, batch: int, ranks: int) -> tuple[Dataset, bool]:
    """One file for each sample, unless larger ones were seen. And whether those were kept open."""
    samples = max(epoch.batches for epoch in main.loader.epochs) * batch * ranks
    seen = open_file_counts(main)
    passing, reopened = sum(files.passing for files in seen), sum(files.reopened_files for files in seen)
    stored = max((files.bytes for files in seen), default=0)
    each = stored / max(max((files.passing - files.reopened + files.reopened_files for files in seen), default=0), 1)
    if each < _SHARD_SAMPLES * size:
        return Dataset(format="npy", num_files_train=samples, record_length_bytes=round(size)), False
    files = max(round(samples * size / each), 1)
    shards = Dataset(
        format="indexed_binary",
        num_files_train=files,
        num_samples_per_file=math.ceil(samples / files),
        record_length_bytes=round(size),
    )
    return shards, not (passing and reopened)


def _preprocessing(main: LoaderProfile, batch: int, size: float, *, from_storage: bool) -> tuple[Time, Time]:
    """A sample's time on a core and asleep, without what the emulation does itself: reading and the hand-off."""
    loader, own = main.loader, (HAND_OFF, DEFAULT_COLLATE)
    assert loader.steady is not None
    making = [s for s, traits in main.stages if not traits.at_start_up and s.name not in own]
    cpu, blocked = sum(s.cpu_seconds for s in making), sum(s.blocked_seconds for s in making)
    whole = sum(s.seconds for s, traits in main.stages if not traits.at_start_up and s.name != HAND_OFF)
    if main.recording.workers and len(main.fetch_times):
        times = main.fetch_times
    else:  # threads are imitated by the wait that they leave
        times = main.batch_times.wait[loader.batches - loader.steady.batches :]
    seconds = float(times.mean()) / batch
    on_cpu, asleep = (seconds * cpu / whole, seconds * blocked / whole) if whole else (0, seconds)
    on_cpu = max(on_cpu - _READ_SECONDS - _READ_SECONDS_A_BYTE * size, 0)
    asleep = 0 if from_storage or asleep < _NEGLIGIBLE * seconds else asleep
    # A batch is the sum of its samples' draws, so those vary more than it does.
    variation = _variation(times) * math.sqrt(batch) if _variation(times) > _STEADY else 0
    return _time(on_cpu, variation), _time(asleep, variation)


def _variation(seconds: RowArray) -> float:
    """Without the rare pauses, as for a checkpoint, which no distribution would put in their places."""
    usual = np.minimum(seconds, np.percentile(seconds, 98))
    return float(usual.std() / usual.mean()) if usual.any() else 0


def _time(mean: float, variation: float) -> Time:
    if variation <= _STEADY or not mean:
        return Time(mean=float(f"{mean:.3g}"))
    return Time(type="gamma", shape=float(f"{variation**-2:.3g}"), scale=float(f"{mean * variation**2:.3g}"))


def _remarks(main: LoaderProfile, ranks: int, *, is_read: bool, from_storage: bool) -> Iterator[str]:
    steady = main.loader.steady or main.loader
    yield (
        f"From a run on {units.count(ranks, 'accelerator')} that took {units.number(steady.samples_per_second)} "
        f"samples/s on each, and waited for data {units.percent(steady.wait_fraction)} of the time."
    )
    yield "The dataset is as large as what the run read in one epoch. Raise num_files_train for the whole of it."
    if not is_read:
        yield "No reads were seen, as with mapped files or a network, so a record is as large as a delivered sample."
    if from_storage:
        yield "The run's waits for its own storage are left out, so faster storage will give more samples/s."
