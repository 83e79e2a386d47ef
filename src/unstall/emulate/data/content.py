"""The random content of one generated file."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from unstall.emulate.config.workload import Dataset
from unstall.emulate.data.sizes import Shape

PIECE = 1 << 20
"""Bytes made at a time: few enough to stay in the processor's cache until they are written."""
_BLOCK = 4096
_PULSE_BYTES = 16 << 20
_BYTES = np.dtype("uint8")


class Content:
    """Depends only on the seed, the file's position and the sizes asked for. No part of it repeats."""

    def __init__(self, dataset: Dataset, position: int, pulse: Callable[[], None]) -> None:
        """`pulse` is called now and then in a large file, and may raise to end it."""
        self._bits = np.random.SFC64([dataset.seed % 2**64, position])
        self._zeros, self._pulse, self._since_pulse = dataset.compressibility, pulse, 0

    def take(self, count: int, dtype: np.dtype[Any] = _BYTES) -> NDArray[Any]:
        """Elements with every bit random, so floats include NaN."""
        length = count * dtype.itemsize
        self._since_pulse += length
        if self._since_pulse > _PULSE_BYTES:
            self._since_pulse = 0
            self._pulse()
        data = self._bits.random_raw(-(-length // 8)).view(np.uint8)[:length]
        if self._zeros:
            # In each block, because that is the unit that file systems and drives compress.
            rest = length % _BLOCK
            data[: length - rest].reshape(-1, _BLOCK)[:, : round(_BLOCK * self._zeros)] = 0
            data[length - rest :][: round(rest * self._zeros)] = 0
        return (data & 1 if dtype.kind == "b" else data).view(dtype)

    def pieces(self, count: int, dtype: np.dtype[Any] = _BYTES) -> Iterator[NDArray[Any]]:
        """The same, a little at a time."""
        step = PIECE // dtype.itemsize
        return (self.take(min(step, count - start), dtype) for start in range(0, count, step))


@dataclass(frozen=True)
class Draft:
    """A file that is being written."""

    dataset: Dataset
    position: int
    shape: Shape
    content: Content
    out: BinaryIO
    indexes: list[BinaryIO]
