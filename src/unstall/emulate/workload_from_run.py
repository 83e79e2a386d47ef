"""`--from`: derive a workload that costs what a profiled run's loader did, with none of its data, names or paths."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from unstall.analysis.findings.rules.storage import open_file_counts, sum_reads
from unstall.analysis.loaders.profile import LoaderProfile
from unstall.analysis.stages.totals import DEFAULT_COLLATE, HAND_OFF
from unstall.analysis.summary import profile_loaders
from unstall.analysis.system.ranks import missing_ranks_note
from unstall.analysis.verdicts import leading_first
from unstall.analysis.what_if.costs import step_cpu_use
from unstall.common import units
from unstall.common.errors import UsageError
from unstall.emulate.config.workload import Dataset, Model, Reader, Time, Train, Workflow, Workload
from unstall.runfile.run import Run

_MAX_EPOCHS = 10  # Further epochs would only repeat the measurement.
_MIN_VARIATION = 0.1  # A time whose standard deviation is below this fraction of its mean is taken as constant.
_MIN_BUSY_CORES = 0.1
_NEGLIGIBLE_FRACTION = 0.02
_MAX_PIPE_BYTES_PER_BATCH = 1000  # A worker's requests arrive through a pipe, and count as reads too.
_MIN_SAMPLES_PER_SHARD = 8
_PAUSE_PERCENTILE = 98  # Longer times are rare pauses, as for checkpoints, which a distribution cannot place.
# This is what the emulation's own read of a cached file takes.
_READ_SECONDS = 20e-6
_READ_SECONDS_PER_BYTE = 0.15e-9


class DerivedWorkload(NamedTuple):
    """A workload, and the remarks that tell its reader what it stands for."""

    workload: Workload
    remarks: list[str]


def derive_workload(run: Run) -> DerivedWorkload:
    """Imitate the loader that the run's verdict is about. Raise UsageError if the run shows too little of it."""
    profiles = profile_loaders(run)
    order = leading_first([profile.loader for profile in profiles])
    profile = min(profiles, key=lambda profile: order(profile.loader), default=None)
    if profile is None or profile.loader.verdict == "inconclusive" or not profile.loader.samples:
        raise UsageError(
            "This run has no loader with enough counted batches to imitate. `unstall report` says what is missing."
        )
    loader, source = profile.loader, profile.source
    assert loader.samples is not None and loader.steady is not None
    ranks = sum(other.source.key == source.key and other.loader.role == loader.role for other in profiles)
    batch_size = max(round(loader.samples / loader.batches), 1)
    batch = profile.median_batch
    delivered_bytes = max(batch.bytes // max(batch.samples, 1), 1) if batch else 1
    reads = sum_reads(profile)
    read_bytes = max(reads.read_bytes, reads.storage_bytes) / reads.batches / batch_size if reads else 0
    saw_reads = read_bytes > max(_NEGLIGIBLE_FRACTION * delivered_bytes, _MAX_PIPE_BYTES_PER_BATCH / batch_size)
    reads_storage = bool(reads and reads.storage_bytes > reads.read_bytes / 2)
    samples = max(epoch.batches for epoch in loader.epochs) * batch_size * ranks
    dataset, keeps_files_open = _derive_dataset(profile, samples, read_bytes if saw_reads else delivered_bytes)
    cpu_time, sleep_time = _derive_preprocessing(profile, batch_size, dataset.record_length_bytes)
    workers = (source.num_workers or 0) if profile.recording.workers else 0
    workload = Workload(
        model=Model(name="profiled"),
        framework="pytorch",
        workflow=Workflow(generate_data=True),
        dataset=replace(dataset, data_folder="data/profiled", record_length_bytes_resize=delivered_bytes),
        reader=Reader(
            data_loader="pytorch" if source.library == "torch" else "builtin",
            batch_size=batch_size,
            read_threads=workers,
            prefetch_size=workers * source.prefetch or Reader().prefetch_size,
            sample_shuffle="seed" if source.shuffled else "off",
            read_type="memory" if keeps_files_open else "on_demand",
            preprocess_cpu_time=cpu_time,
            preprocess_time=Time() if reads_storage else sleep_time,
        ),
        train=_derive_training(profile),
    )
    remarks = [
        f"From a run on {units.count(ranks, 'accelerator')} that took {units.number(loader.steady.samples_per_second)} "
        f"samples/s on each, and waited for data {units.percent(loader.steady.wait_fraction)} of the time.",
        *filter(None, [missing_ranks_note(run)]),
        "The dataset is as large as what the run read in one epoch. Raise num_files_train for the whole of it.",
    ]
    if not saw_reads:
        remarks.append(
            "No reads were seen, as with mapped files or a network, so a record is as large as a delivered sample."
        )
    if reads_storage:
        remarks.append("The run's waits for its own storage are left out, so faster storage will give more samples/s.")
    return DerivedWorkload(workload, remarks)


def _derive_dataset(profile: LoaderProfile, samples: int, sample_bytes: float) -> tuple[Dataset, bool]:
    """Return a dataset with a file for each sample unless the run read shards, and whether shards were kept open."""
    counts = open_file_counts(profile)
    distinct_files = max((count.passing - count.reopened + count.reopened_files for count in counts), default=0)
    file_bytes = max((count.bytes for count in counts), default=0) / max(distinct_files, 1)
    if file_bytes < _MIN_SAMPLES_PER_SHARD * sample_bytes:
        return Dataset(format="npy", num_files_train=samples, record_length_bytes=round(sample_bytes)), False
    file_count = max(round(samples * sample_bytes / file_bytes), 1)
    shards = Dataset(
        format="indexed_binary",
        num_files_train=file_count,
        num_samples_per_file=math.ceil(samples / file_count),
        record_length_bytes=round(sample_bytes),
    )
    reopens = any(count.passing for count in counts) and any(count.reopened_files for count in counts)
    return shards, not reopens


def _derive_preprocessing(profile: LoaderProfile, batch_size: int, sample_bytes: float) -> tuple[Time, Time]:
    """Return a sample's time on a core and asleep, less what the emulation does itself: reading and collating."""
    stages = [stage for stage, traits in profile.stages if not traits.at_start_up and stage.name != HAND_OFF]
    preprocessing = [stage for stage in stages if stage.name != DEFAULT_COLLATE]
    if profile.recording.workers and len(profile.fetch_times):
        batch_seconds = profile.fetch_times
    else:  # A loader's own threads are imitated by the wait that they leave.
        batch_seconds = _after_warm_up(profile, profile.batch_times.wait)
    seconds = float(batch_seconds.mean()) / batch_size
    cpu_seconds, sleep_seconds = 0.0, seconds
    if total := sum(stage.seconds for stage in stages):
        cpu_seconds = seconds * sum(stage.cpu_seconds for stage in preprocessing) / total
        sleep_seconds = seconds * sum(stage.blocked_seconds for stage in preprocessing) / total
    cpu_seconds = max(cpu_seconds - _READ_SECONDS - _READ_SECONDS_PER_BYTE * sample_bytes, 0)
    if sleep_seconds < _NEGLIGIBLE_FRACTION * seconds:
        sleep_seconds = 0
    # A batch's time is the sum of its samples' draws, so each sample varies more than the batch does.
    batch_variation = _variation(batch_seconds)
    variation = batch_variation * math.sqrt(batch_size) if batch_variation > _MIN_VARIATION else 0
    return _distribution(cpu_seconds, variation), _distribution(sleep_seconds, variation)


def _derive_training(profile: LoaderProfile) -> Train:
    cpu_fraction, cores, queued_fraction = step_cpu_use(profile)
    step_seconds = _after_warm_up(profile, profile.batch_times.step) * (1 - queued_fraction)
    busy_cores = cpu_fraction * cores
    return Train(
        epochs=min(profile.loader.epoch_count, _MAX_EPOCHS),
        computation_time=_distribution(float(step_seconds.mean()), _variation(step_seconds)),
        computation_cores=round(busy_cores, 2) if busy_cores > _MIN_BUSY_CORES else 0,
    )


def _after_warm_up(profile: LoaderProfile, per_batch: NDArray[Any]) -> NDArray[Any]:
    assert profile.loader.steady is not None
    return per_batch[profile.loader.batches - profile.loader.steady.batches :]


def _variation(seconds: NDArray[Any]) -> float:
    """Return the standard deviation as a fraction of the mean, with rare pauses cut down to the usual."""
    usual = np.minimum(seconds, np.percentile(seconds, _PAUSE_PERCENTILE))
    return float(usual.std() / usual.mean()) if usual.any() else 0


def _distribution(mean: float, variation: float) -> Time:
    """Return a constant or a gamma distribution, rounded to three digits for the workload's reader."""
    if variation <= _MIN_VARIATION or not mean:
        return Time(mean=float(f"{mean:.3g}"))
    return Time(type="gamma", shape=float(f"{variation**-2:.3g}"), scale=float(f"{mean * variation**2:.3g}"))
