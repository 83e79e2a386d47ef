"""What the writers and readers of all formats share.

For a damaged file, a reader raises ValueError or whatever its library raises, and its caller adds the file's name.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from unstall.emulate.config.workload import Dataset, Workload
from unstall.emulate.data.access import FileAccess, Handle
from unstall.emulate.data.layout import Shape
from unstall.emulate.data.listing import FileList

TRUNCATED = "it is cut short, or of another format"
PIECE_BYTES = 1 << 20
"""Content is made in pieces that stay in the processor's cache until they are written."""
_COMPRESSION_BLOCK_BYTES = 4096  # File systems and drives compress each block of this size by itself.
_PROGRESS_BYTES = 16 << 20
_BYTE = np.dtype("uint8")


class RandomContent:
    """The random content of one file. It depends only on the seed, the file's position and the sizes asked for."""

    def __init__(self, dataset: Dataset, position: int, on_progress: Callable[[], None]) -> None:
        """Call `on_progress` now and then within a large file. It may raise to stop the writing."""
        self._generator = np.random.SFC64([dataset.seed % 2**64, position])
        self._zero_fraction = dataset.compressibility
        self._on_progress = on_progress
        self._unreported_bytes = 0

    def take(self, count: int, dtype: np.dtype[Any] = _BYTE) -> NDArray[Any]:
        """Return the next elements. Every bit is random, so floats include NaN."""
        length = count * dtype.itemsize
        self._unreported_bytes += length
        if self._unreported_bytes > _PROGRESS_BYTES:
            self._unreported_bytes = 0
            self._on_progress()
        data = self._generator.random_raw(-(-length // 8)).view(np.uint8)[:length]
        if self._zero_fraction:
            block, remainder = _COMPRESSION_BLOCK_BYTES, length % _COMPRESSION_BLOCK_BYTES
            data[: length - remainder].reshape(-1, block)[:, : round(block * self._zero_fraction)] = 0
            data[length - remainder :][: round(remainder * self._zero_fraction)] = 0
        return (data & 1 if dtype.kind == "b" else data).view(dtype)

    def pieces(self, count: int, dtype: np.dtype[Any] = _BYTE) -> Iterator[NDArray[Any]]:
        """Yield the next elements in pieces of at most `PIECE_BYTES`."""
        step = PIECE_BYTES // dtype.itemsize
        return (self.take(min(step, count - start), dtype) for start in range(0, count, step))


@dataclass(frozen=True)
class NewFile:
    """Everything that a format's writer needs to write one data file and its indexes."""

    dataset: Dataset
    position: int
    sample_shape: Shape
    content: RandomContent
    output: BinaryIO
    index_outputs: list[BinaryIO]


class SampleIndex(NamedTuple):
    """Where each sample of a file starts, and how many bytes it has."""

    offsets: NDArray[np.uint64]
    sizes: NDArray[np.uint64]


class ReadContext:
    """The state that all open files of one reader share."""

    def __init__(self, workload: Workload, files: FileList, *, decode: bool) -> None:
        self.workload, self.files, self.decode = workload, files, decode
        self.access = FileAccess(files.store, workload.reader)
        self.samples_per_file = workload.dataset.num_samples_per_file
        # Nearly every file holds equal samples back to back, and then one number stands for its index.
        self._strides = np.zeros(len(files), np.uint64).data
        self._irregular_indexes: dict[int, SampleIndex] = {}

    def check_sample_count(self, count: int) -> None:
        """Raise ValueError if a file with this many samples has fewer than the workload says."""
        if count < self.samples_per_file:
            raise ValueError(f"dataset.num_samples_per_file is {self.samples_per_file:,}, but it has {count:,}")

    def locate_sample(self, file_number: int, row: int, read_index: Callable[[], SampleIndex]) -> tuple[int, int]:
        """Return a sample's offset and size. Each file's index is read only once."""
        if stride := self._strides[file_number]:
            return row * stride, stride
        if file_number not in self._irregular_indexes:
            offsets, sizes = index = read_index()
            self.check_sample_count(min(len(offsets), len(sizes)))
            if sizes[0] and not offsets[0] and (sizes == sizes[0]).all() and (np.diff(offsets) == sizes[0]).all():
                self._strides[file_number] = stride = int(sizes[0])
                return row * stride, stride
            self._irregular_indexes[file_number] = index
        index = self._irregular_indexes[file_number]
        return int(index.offsets[row]), int(index.sizes[row])


class OpenFile(ABC):
    """A data file that is open for reading samples. Nothing is read before the first sample."""

    def __init__(self, context: ReadContext, number: int, handle: Handle) -> None:
        self.context, self.number, self.handle = context, number, handle

    @abstractmethod
    def read(self, row: int) -> Any:
        """Read a sample. The result is valid until the next read, and is meaningful only if the context decodes."""

    def drop_cache(self) -> None:  # noqa: B027
        """Drop the loaded samples, because the reader turns to another file."""

    def close(self) -> None:
        self.handle.close()
