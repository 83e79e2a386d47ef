"""Fingerprints of a batch's samples: 32 bits each, the same in every process and on every host."""

from __future__ import annotations

from typing import Any
from zlib import crc32

from unstall.capture.inspection.objects import SCALAR_TYPES

_MAX_SAMPLES = 128
_MAX_COLUMNS = 6
_MAX_ELEMENTS = 128  # of each sample in each column
_MAX_TEXT = 4096


def of_samples(columns: list[Any]) -> tuple[list[int], list[int]]:
    """One of each sample's content, and one of its names and labels alone, which augmentation leaves as they are."""
    contents: list[int] = []
    keys: list[int] = []
    for column in (column[:_MAX_SAMPLES] for column in columns[:_MAX_COLUMNS]):
        is_key = isinstance(column, (list, tuple)) or column.ndim == 1
        rows = _values(column) if is_key else _rows(column)
        contents = list(map(crc32, rows, contents or [0] * len(rows)))
        if is_key and not _only_counts(column):
            keys = list(map(crc32, rows, keys or [0] * len(rows)))
    return contents, keys


def _values(column: Any) -> list[bytes]:
    if not isinstance(column, (list, tuple)):
        return _split(column.tobytes(), len(column))
    texts = (value[:_MAX_TEXT] if type(value) in (str, bytes) else value for value in column)
    return [ascii(text).encode() if type(text) in SCALAR_TYPES else b"" for text in texts]


def _rows(array: Any) -> list[bytes]:
    if array.ndim == 2 and array.dtype.kind in "iu":
        # Token ids: the same text may come padded to another width.
        return [row.rstrip(b"\0") for row in _split(array[:, : 4 * _MAX_ELEMENTS].tobytes(), len(array))]
    # A grid over each sample, since its edges are often blank.
    steps, size = [1] * array.ndim, array.size // len(array)
    while size > _MAX_ELEMENTS:
        axis = max(range(1, array.ndim), key=lambda axis: array.shape[axis] / steps[axis])
        steps[axis], size = steps[axis] * 4, size // 4
    grid = tuple(slice(min(step, length) // 2, None, step) for step, length in zip(steps, array.shape, strict=True))
    return _split(array[grid].tobytes(), len(array))


def _split(data: bytes, count: int) -> list[bytes]:
    size = len(data) // count
    return [data[at * size : (at + 1) * size] for at in range(count)]


def _only_counts(column: Any) -> bool:
    """Evenly spaced numbers may be a position in the worker's own shard, which says nothing about the sample."""
    values = column[:8] if isinstance(column, (list, tuple)) else column[:8].tolist()
    if not all(type(value) is int for value in values):
        return False
    return len(set(map(int.__sub__, values[1:], values))) <= 1
