"""The loader that reads through torch's DataLoader."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.utils.data import DataLoader, default_collate, get_worker_info

from unstall.common.errors import UnstallError
from unstall.emulate.loaders.fetching import Fetcher
from unstall.emulate.loaders.shard import Shard

_BatchKey = tuple[int, Sequence[int]]
"""An epoch, and the samples of one of its batches."""
_BatchResult = tuple[Any, "int | UnstallError"]
"""A batch, and the bytes read for it. An error is returned, since torch adds a traceback to one that is raised."""


class TorchLoader:
    """A DataLoader with persistent workers, as DLIO has."""

    def __init__(self, shard: Shard) -> None:
        # The checks before the run have already warned of too many workers, in the workload's terms.
        warnings.filterwarnings("ignore", "This DataLoader will create")
        reader = shard.workload.reader
        self._sampler, self._dataset = _BatchSampler(shard), _BatchDataset(shard)
        worker_options = {
            "prefetch_factor": shard.prefetch_factor,
            "persistent_workers": True,
            "multiprocessing_context": reader.multiprocessing_context,
        }
        self._loader = DataLoader(
            self._dataset,
            batch_size=None,
            sampler=self._sampler,
            collate_fn=_unchanged,
            num_workers=shard.worker_count,
            pin_memory=reader.pin_memory and torch.cuda.is_available(),
            **(worker_options if shard.worker_count else {}),
        )

    def epoch(self, number: int) -> Iterator[int]:
        self._sampler.epoch = number
        return _batch_sizes(iter(self._loader))

    def close(self) -> None:
        self._dataset.close()
        if self._loader._iterator is not None:
            self._loader._iterator._shutdown_workers()


class _BatchSampler:
    def __init__(self, shard: Shard) -> None:
        self._shard = shard
        self.epoch = 0

    def __iter__(self) -> Iterator[_BatchKey]:
        return ((self.epoch, samples) for samples in self._shard.batches(self.epoch, range(self._shard.steps)))


class _BatchDataset:
    def __init__(self, shard: Shard) -> None:
        self._shard = shard
        self._dummy_sample = shard.create_dummy_sample()
        self._fetcher: Fetcher | None = None

    def __getitem__(self, key: _BatchKey) -> _BatchResult:
        epoch, samples = key
        try:
            if self._fetcher is None:
                self._fetcher = Fetcher(self._shard, getattr(get_worker_info(), "id", 0), decode=True)
            size = self._fetcher.fetch(epoch, samples)
        except UnstallError as error:
            return None, error
        return None if self._dummy_sample is None else default_collate([self._dummy_sample] * len(samples)), size

    def close(self) -> None:
        if self._fetcher is not None:
            self._fetcher.close()


def _unchanged(batch: object) -> object:
    return batch


def _batch_sizes(results: Iterator[_BatchResult]) -> Iterator[int]:
    try:
        for _, size in results:
            if isinstance(size, UnstallError):
                raise size
            yield size
    except (RuntimeError, ConnectionError, EOFError) as error:
        cause = str(error).strip().rpartition("\n")[2]
        raise UnstallError(f"torch's loader failed: {cause} Check the free memory and the size of /dev/shm.") from error
