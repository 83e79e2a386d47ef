"""Read through torch's DataLoader."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.utils.data import DataLoader, default_collate, get_worker_info

from unstall.common.errors import UnstallError
from unstall.emulate.loaders.fetching import Fetcher
from unstall.emulate.loaders.share import Share


class Samples:
    """The dataset. An index is a whole batch's, with its epoch."""

    def __init__(self, share: Share) -> None:
        self._share = share
        self._stand_in = share.stand_in()
        self._fetcher: Fetcher | None = None

    def __getitem__(self, index: tuple[int, Sequence[int]]) -> tuple[Any, int | UnstallError]:
        """torch would add a traceback to the message of an error that was raised, so it is returned."""
        try:
            if self._fetcher is None:
                self._fetcher = Fetcher(self._share, getattr(get_worker_info(), "id", 0), decode=True)
            size = self._fetcher.fetch(*index)
        except UnstallError as error:
            return None, error
        return None if self._stand_in is None else default_collate([self._stand_in] * len(index[1])), size

    def close(self) -> None:
        """Close the files that this process has opened."""
        if self._fetcher is not None:
            self._fetcher.close()


class _Sampler:
    def __init__(self, share: Share) -> None:
        self._order = share.order()
        self.epoch = 0

    def __iter__(self) -> Iterator[tuple[int, Sequence[int]]]:
        return ((self.epoch, samples) for samples in self._order.batches(self.epoch, range(self._order.steps)))


def _as_it_is(batch: object) -> object:
    return batch


class Loader:
    """With persistent workers, as DLIO has."""

    def __init__(self, share: Share) -> None:
        # The check before the run has said so, in the workload's terms.
        warnings.filterwarnings("ignore", "This DataLoader will create")
        reader = share.workload.reader
        self._sampler, self._samples = _Sampler(share), Samples(share)
        with_workers = {
            "prefetch_factor": share.depth,
            "persistent_workers": True,
            "multiprocessing_context": reader.multiprocessing_context,
        }
        self._loader = DataLoader(
            self._samples,
            batch_size=None,
            sampler=self._sampler,
            collate_fn=_as_it_is,
            num_workers=share.workers,
            pin_memory=reader.pin_memory and torch.cuda.is_available(),
            **(with_workers if share.workers else {}),
        )

    def epoch(self, number: int) -> Iterator[int]:
        """See `share.Loader`."""
        self._sampler.epoch = number
        return _sizes(iter(self._loader))

    def close(self) -> None:
        """End the workers."""
        self._samples.close()
        if self._loader._iterator is not None:
            self._loader._iterator._shutdown_workers()


def _sizes(batches: Iterator[tuple[Any, int | UnstallError]]) -> Iterator[int]:
    try:
        for _, size in batches:
            if isinstance(size, UnstallError):
                raise size
            yield size
    except (RuntimeError, ConnectionError, EOFError) as error:
        cause = str(error).strip().rpartition("\n")[2]
        raise UnstallError(f"torch's loader failed: {cause} Check the free memory and the size of /dev/shm.") from error
