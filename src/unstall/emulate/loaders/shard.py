"""One rank's part of one split: which samples it reads in an epoch, and in what order."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from unstall.emulate.config.workload import Split, Workload
from unstall.emulate.data import layout
from unstall.emulate.data.listing import FileList
from unstall.emulate.outputs.trace import SampleTrace

_FEISTEL_ROUNDS = 6
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_SAMPLES_PER_SHUFFLE = 4096  # This many are worth a NumPy call, and memory does not grow with the dataset.
_DEFAULT_PREFETCH_FACTOR = 2  # This is torch's.


class Loader(Protocol):
    """A data loader, whose workers live from its first epoch until `close`."""

    def epoch(self, number: int) -> Iterator[int]:
        """Yield the bytes read for each planned step. Raise UnstallError if a file cannot be read."""

    def close(self) -> None:
        """End the workers."""


@dataclass(frozen=True)
class Shard:
    """Everything that a loader and its workers need to read one rank's part of a split."""

    workload: Workload
    split: Split
    files: FileList | None
    """The synthetic loader has no files."""
    rank: int
    rank_count: int
    trace: SampleTrace | None = None

    @property
    def steps(self) -> int:
        return self.workload.planned_steps(self.split, self.rank_count)

    @property
    def batch_size(self) -> int:
        return self.workload.reader.batch(self.split)

    @property
    def is_shuffled(self) -> bool:
        return self.workload.reader.sample_shuffle != "off" or self.workload.reader.file_shuffle != "off"

    @property
    def worker_count(self) -> int:
        """Return the number of reading processes. TensorFlow reads on threads, and has none."""
        reader = self.workload.reader
        return reader.read_threads if reader.data_loader in ("pytorch", "builtin") else 0

    @property
    def prefetch_factor(self) -> int:
        """Return how many batches each worker may be ahead."""
        return math.ceil(self.workload.reader.prefetch_size / max(self.worker_count, 1)) or _DEFAULT_PREFETCH_FACTOR

    @property
    def only_reads(self) -> bool:
        """Return whether the steps take no time, so that the run only measures how fast the files can be read."""
        return self.workload.step_time(self.split).is_zero

    def create_dummy_sample(self) -> NDArray[Any] | None:
        """Return the array that is handed on for each sample. A run that only reads has none unless it sets a size."""
        reader, resize = self.workload.reader, self.workload.dataset.record_length_bytes_resize
        if reader.transformed_record_dims:
            return np.ones(reader.transformed_record_dims, reader.transformed_record_element_type)
        side = max(math.isqrt(resize or int(layout.sample_bytes(self.workload.dataset))), 1)
        return None if self.only_reads and not resize else np.ones((side, side), np.uint8)

    def shuffle_seed(self, epoch: int) -> int:
        train = self.workload.train
        return train.seed + epoch if train.seed_change_epoch else train.seed

    def batches(self, epoch: int, steps: range, *, keep_files_together: bool = False) -> Iterator[Sequence[int]]:
        """Yield the sample numbers for each of the steps, which count from 0. Samples are numbered through all files.

        With `keep_files_together`, any shuffle moves only whole files.
        """
        samples, batch_size, seed = self._own_samples(), self.batch_size, self.shuffle_seed(epoch)
        if not self.is_shuffled:
            first = samples.start
            yield from (range(first + step * batch_size, first + (step + 1) * batch_size) for step in steps)
            return
        steps_at_once = max(_SAMPLES_PER_SHUFFLE // batch_size, 1)
        for start in range(0, len(steps), steps_at_once):
            some_steps = np.array(steps[start : start + steps_at_once])
            positions = (some_steps[:, None] * batch_size + np.arange(batch_size)).ravel()
            if self.workload.reader.sample_shuffle == "off" or keep_files_together:
                shuffled = self._shuffle_files(samples, positions, seed)
            else:
                shuffled = samples.start + permute(positions, len(samples), seed)
            yield from shuffled.reshape(-1, batch_size).tolist()

    def _own_samples(self) -> range:
        dataset = self.workload.dataset
        total = dataset.files(self.split) * dataset.num_samples_per_file
        per_rank, needed = -(-total // self.rank_count), self.workload.steps(self.split, self.rank_count)
        # If the last ranks are left with too few samples for their steps, they reach back into the rank before.
        first = min(self.rank * per_rank, total - needed * self.batch_size)
        return range(first, min(first + per_rank, total))

    def _shuffle_files(self, samples: range, positions: NDArray[np.int64], seed: int) -> NDArray[np.int64]:
        """Return the samples at the positions after shuffling files. A file shared with another rank stays in place."""
        per_file = self.workload.dataset.num_samples_per_file
        first_whole, end_whole = -(-samples.start // per_file), samples.stop // per_file
        files, rows = np.divmod(samples.start + positions, per_file)
        is_whole = (files >= first_whole) & (files < end_whole)
        files[is_whole] = first_whole + permute(files[is_whole] - first_whole, max(end_whole - first_whole, 1), seed)
        return files * per_file + rows  # type: ignore[no-any-return]


def permute(positions: NDArray[np.int64], size: int, seed: int) -> NDArray[np.int64]:
    """Return where a random permutation of `range(size)` sends the positions, without building the permutation.

    It is a Feistel network, which is applied again to every result that falls outside the range.
    """
    half_bits = np.uint64(max(((size - 1).bit_length() + 1) // 2, 2))
    half_mask = (np.uint64(1) << half_bits) - np.uint64(1)
    keys = np.random.SeedSequence(abs(seed)).generate_state(_FEISTEL_ROUNDS, np.uint64)
    result, pending = positions.astype(np.uint64), np.arange(len(positions))
    while len(pending):
        left, right = result[pending] >> half_bits, result[pending] & half_mask
        for key in keys:
            hashed = (right + key) * _HASH_MULTIPLIER
            hashed = (hashed ^ (hashed >> np.uint64(29))) * _HASH_MULTIPLIER
            left, right = right, left ^ (hashed >> (np.uint64(64) - half_bits))
        result[pending] = left << half_bits | right
        pending = pending[result[pending] >= size]
    return result.astype(np.int64)
