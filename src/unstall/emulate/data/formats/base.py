"""What the formats' readers have in common. They raise ValueError and the like; the caller names the file."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unstall.emulate.config.workload import Workload
from unstall.emulate.data.access import Access, Handle
from unstall.emulate.data.listing import Files

CUT_SHORT = "it is cut short, or of another format"
Index = tuple[NDArray[np.uint64], NDArray[np.uint64]]
"""The offsets and sizes of a file's samples."""


def too_few(found: int, wanted: int) -> ValueError:
    """For a file with fewer samples than the workload says."""
    return ValueError(f"dataset.num_samples_per_file is {wanted:,}, but it has {found:,}")


class Context:
    """One reader's."""

    def __init__(self, workload: Workload, files: Files, access: Access, decode: bool) -> None:
        self.workload, self.files, self.access, self.decode = workload, files, access, decode
        self.per_file = workload.dataset.num_samples_per_file
        # Nearly every index is of equal samples back to back, and then one number stands for it.
        self._strides = np.zeros(len(files), np.uint64).data
        self._irregular: dict[int, Index] = {}

    def extent(self, number: int, row: int, load: Callable[[], Index]) -> tuple[int, int]:
        """A sample's offset and size. Each file's index is loaded once."""
        if stride := self._strides[number]:
            return row * stride, stride
        if number not in self._irregular:
            offsets, sizes = load()
            if len(offsets) < self.per_file or len(sizes) < self.per_file:
                raise too_few(min(len(offsets), len(sizes)), self.per_file)
            if sizes[0] and not offsets[0] and (sizes == sizes[0]).all() and (np.diff(offsets) == sizes[0]).all():
                self._strides[number] = stride = int(sizes[0])
                return row * stride, stride
            self._irregular[number] = offsets, sizes
        offsets, sizes = self._irregular[number]
        return int(offsets[row]), int(sizes[row])


class OpenFile(ABC):
    """Making one reads nothing."""

    def __init__(self, context: Context, number: int, handle: Handle) -> None:
        self.context, self.number, self.handle = context, number, handle

    @abstractmethod
    def read(self, row: int) -> Any:
        """The sample, which is valid until the next read. Without decoding, anything."""

    def forget(self) -> None:  # noqa: B027
        """Drop what was loaded, because the reader turns to another file."""

    def close(self) -> None:
        """For good."""
        self.handle.close()


@dataclass(frozen=True)
class Whole:
    """A format whose files are read from end to end."""

    is_whole: Callable[[memoryview], bool]
    """A check of the framing that costs next to nothing."""
    decode: Callable[[memoryview], Any]
    """Gives the samples, or with `one_sample` the sample that stands for them all."""
    one_sample: bool = False


class WholeFile(OpenFile):
    """Loaded once for the samples that are read from it in a row."""

    def __init__(self, kind: Whole, context: Context, number: int, handle: Handle) -> None:
        super().__init__(context, number, handle)
        self._kind = kind
        self._samples: Any = None

    def read(self, row: int) -> Any:
        kind, context = self._kind, self.context
        if self._samples is None or kind.one_sample:
            data = self.handle.read_file()
            if not kind.is_whole(data):
                raise EOFError(CUT_SHORT)
            self._samples = kind.decode(data) if context.decode else data
        if kind.one_sample or not context.decode:
            return self._samples
        if len(self._samples) < context.per_file:
            raise too_few(len(self._samples), context.per_file)
        return self._samples[row]

    def forget(self) -> None:
        self._samples = None
