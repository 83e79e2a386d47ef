"""One rank's part of one split, and the loader for it."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING, Protocol

import numpy as np

from unstall.emulate.config.workload import Split, Workload
from unstall.emulate.data import sizes
from unstall.emulate.data.listing import Files
from unstall.emulate.order import Order
from unstall.emulate.outputs.trace import ItemTrace

if TYPE_CHECKING:
    from unstall.runfile.run import RowArray

_MODULES = {"pytorch": "through_torch", "tensorflow": "through_tf", "builtin": "builtin", "synthetic": "builtin"}


@dataclass(frozen=True)
class Share:
    """It travels to the workers."""

    workload: Workload
    split: Split
    files: Files | None
    """None for the synthetic loader."""
    rank: int
    ranks: int
    trace: ItemTrace | None = None

    def order(self, *, keeps_files: bool = False) -> Order:
        """Of its samples."""
        return Order(self.workload, self.split, self.rank, self.ranks, keeps_files=keeps_files)

    @property
    def workers(self) -> int:
        """The processes that read for it."""
        reader = self.workload.reader
        return reader.read_threads if reader.data_loader in ("pytorch", "builtin") else 0

    @property
    def depth(self) -> int:
        """The batches that each of them may be ahead."""
        return math.ceil(self.workload.reader.prefetch_size / max(self.workers, 1)) or 2

    @property
    def only_reads(self) -> bool:
        """Whether the steps take no time, so that the run asks only how fast the files can be read."""
        return self.workload.step_time(self.split).is_zero

    def stand_in(self) -> RowArray | None:
        """The array that is handed on for each sample. A run that only reads has none, unless it names a size."""
        reader, resize = self.workload.reader, self.workload.dataset.record_length_bytes_resize
        if reader.transformed_record_dims:
            return np.ones(reader.transformed_record_dims, reader.transformed_record_element_type)
        side = max(math.isqrt(resize or int(sizes.sample_bytes(self.workload.dataset))), 1)
        return None if self.only_reads and not resize else np.ones((side, side), np.uint8)


class Loader(Protocol):
    """Its workers live from its first epoch until `close`."""

    def epoch(self, number: int) -> Iterator[int]:
        """Exactly the planned steps. Raises UnstallError if a file cannot be read."""

    def close(self) -> None:
        """End the workers."""


def loader_for(share: Share) -> Loader:
    """This imports its framework."""
    module = import_module(f"{__package__}.{_MODULES[share.workload.reader.data_loader]}")
    return module.Loader(share)  # type: ignore[no-any-return]
