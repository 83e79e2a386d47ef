"""Which samples a rank reads in an epoch, and in what order. Nothing here grows with the dataset."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from unstall.emulate.config.workload import Split, Workload

if TYPE_CHECKING:
    from unstall.runfile.run import RowArray

_ROUNDS = 6
_MIX = np.uint64(0x9E3779B97F4A7C15)
_SAMPLES_AT_ONCE = 4096


def epoch_seed(workload: Workload, epoch: int) -> int:
    """Epochs count from 1."""
    return workload.train.seed + epoch * workload.train.seed_change_epoch


def permuted(positions: RowArray, size: int, seed: int) -> RowArray:
    """Where a random permutation of `range(size)` sends the positions: a Feistel network, walked into range."""
    half = np.uint64(max(((size - 1).bit_length() + 1) // 2, 2))
    mask = (np.uint64(1) << half) - np.uint64(1)
    keys = np.random.SeedSequence(abs(seed)).generate_state(_ROUNDS, np.uint64)
    result, pending = positions.astype(np.uint64), np.arange(len(positions))
    while len(pending):
        left, right = result[pending] >> half, result[pending] & mask
        for key in keys:
            mixed = (right + key) * _MIX
            left, right = right, left ^ ((mixed ^ mixed >> np.uint64(29)) * _MIX >> np.uint64(64) - half)
        result[pending] = walked = left << half | right
        pending = pending[walked >= size]
    return result.astype(np.int64)


class Order:
    """Sample g is number g mod S of file g // S. With `keeps_files`, a shuffle leaves each file's samples together."""

    def __init__(self, workload: Workload, split: Split, rank: int, ranks: int, *, keeps_files: bool = False) -> None:
        self.steps = workload.planned_steps(split, ranks)
        self._workload = workload
        self._batch = workload.reader.batch(split)
        self._per_file = workload.dataset.num_samples_per_file
        total = workload.dataset.files(split) * self._per_file
        share = -(-total // ranks)
        # Where the last ranks' shares fall short of their steps, they reach back into their neighbours'.
        self._first = min(rank * share, total - workload.steps(split, ranks) * self._batch)
        self._size = min(share, total - self._first)
        self._shuffles_samples = workload.reader.sample_shuffle != "off" and not keeps_files
        self.is_shuffled = (workload.reader.sample_shuffle, workload.reader.file_shuffle) != ("off", "off")

    def batches(self, epoch: int, steps: range) -> Iterator[Sequence[int]]:
        """The samples of each of these steps, which count from 0."""
        first, batch = self._first, self._batch
        if not self.is_shuffled:
            yield from (range(first + step * batch, first + (step + 1) * batch) for step in steps)
            return
        at_once = max(_SAMPLES_AT_ONCE // batch, 1)
        for at in range(0, len(steps), at_once):
            positions = (np.array(steps[at : at + at_once])[:, None] * batch + np.arange(batch)).ravel()
            yield from self._shuffled(positions, epoch_seed(self._workload, epoch)).reshape(-1, batch).tolist()

    def _shuffled(self, positions: RowArray, seed: int) -> RowArray:
        if self._shuffles_samples:
            return self._first + permuted(positions, self._size, seed)
        # A file that the rank shares with a neighbour stays in its place.
        low, high = -(-self._first // self._per_file), (self._first + self._size) // self._per_file
        files, within = np.divmod(self._first + positions, self._per_file)
        whole = (files >= low) & (files < high)
        files[whole] = low + permuted(files[whole] - low, max(high - low, 1), seed)
        samples: RowArray = files * self._per_file + within
        return samples
