"""Read the values in a batch's columns: fingerprint its samples, and measure its padding. Column names play no part."""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple
from zlib import crc32

from unstall.capture.inspection.objects import SCALAR_TYPES

# These bound the time for fingerprinting one batch. The last three are for each sample in each column.
_MAX_FINGERPRINTED_SAMPLES, _MAX_FINGERPRINTED_COLUMNS = 128, 6
_MAX_ELEMENTS, _MAX_TOKENS, _MAX_TEXT_LENGTH = 128, 512, 4096
_GRID_STEP = 4
_COUNTER_CHECK_ITEMS = 8

# These bound the time for measuring the padding of one batch.
_MAX_PADDING_COLUMNS, _MAX_PADDING_SAMPLES, _MAX_TIME_STEPS = 4, 64, 1024
# A narrower array more likely holds a few features than a sequence.
_MIN_TIME_STEPS = 8
# A column that is this many times smaller than the largest, as labels beside images are, is little of the step's work.
_MINOR_COLUMN_RATIO = 16
# A value is padding only if in this share of the rows it stands nowhere but at the end.
_MIN_CLEAN_ROW_SHARE = 0.9


class Fingerprints(NamedTuple):
    """Two hashes of 32 bits for each of a batch's first samples. They are the same in every process and host."""

    contents: list[int]
    keys: list[int]
    """The hashes of the names and labels alone, which augmentation leaves as they are."""


class TokenCounts(NamedTuple):
    slots: int
    """The places in the batch, with tokens or with padding."""
    tokens: int


def fingerprint_samples(columns: list[Any]) -> Fingerprints:
    """Hash each sample over columns that all have one row for each sample."""
    contents: list[int] = []
    keys: list[int] = []
    for whole_column in columns[:_MAX_FINGERPRINTED_COLUMNS]:
        column = whole_column[:_MAX_FINGERPRINTED_SAMPLES]
        holds_scalars = isinstance(column, (list, tuple)) or column.ndim == 1
        rows = _encode_scalars(column) if holds_scalars else _encode_rows(column)
        contents = list(map(crc32, rows, contents or [0] * len(rows)))
        if holds_scalars and not _is_counter(column):
            keys = list(map(crc32, rows, keys or [0] * len(rows)))
    return Fingerprints(contents, keys)


def _encode_scalars(column: Any) -> list[bytes]:
    if not isinstance(column, (list, tuple)):
        return _split_rows(column)
    shortened = (value[:_MAX_TEXT_LENGTH] if type(value) in (str, bytes) else value for value in column)
    return [ascii(value).encode() if type(value) in SCALAR_TYPES else b"" for value in shortened]


def _encode_rows(array: Any) -> list[bytes]:
    """Return some bytes of each sample in an array of two or more axes."""
    if array.ndim == 2 and array.dtype.kind in "iu":
        # These may be token ids, and the same text may come padded to another width.
        return [row.rstrip(b"\0") for row in _split_rows(array[:, :_MAX_TOKENS])]
    # Take a grid over the whole sample, since its edges are often blank.
    steps, elements = [1] * array.ndim, array.size // len(array)
    while elements > _MAX_ELEMENTS:
        longest_axis = max(range(1, array.ndim), key=lambda axis: array.shape[axis] / steps[axis])
        steps[longest_axis] *= _GRID_STEP
        elements //= _GRID_STEP
    grid = tuple(slice(min(step, length) // 2, None, step) for step, length in zip(steps, array.shape, strict=True))
    return _split_rows(array[grid])


def _split_rows(array: Any) -> list[bytes]:
    data = array.tobytes()
    row_bytes = len(data) // len(array)
    return [data[row * row_bytes : (row + 1) * row_bytes] for row in range(len(array))]


def _is_counter(column: Any) -> bool:
    """Return whether the column begins with evenly spaced integers, which may only be places in a worker's shard."""
    head = column[:_COUNTER_CHECK_ITEMS]
    numbers = head if isinstance(head, (list, tuple)) else head.tolist()
    if not all(type(number) is int for number in numbers):
        return False
    return len({after - before for before, after in itertools.pairwise(numbers)}) <= 1


def count_tokens(columns: list[Any]) -> TokenCounts | None:
    """Count a batch's slots and tokens, or return None if it holds nothing like token ids or padded sequences."""
    arrays = sorted((column for column in columns if hasattr(column, "ndim")), key=lambda array: -array.size)
    candidates = [array for array in arrays if array.ndim in (2, 3) and array.dtype.kind in "biuf"]
    unpadded = None
    for array in candidates[:_MAX_PADDING_COLUMNS]:
        for grid in _sample_by_time_views(array):
            largest, time_steps = arrays[0], grid.shape[1]
            shares_time_axis = largest.ndim <= 3 and time_steps in largest.shape
            if largest.size > _MINOR_COLUMN_RATIO * array.size and not shares_time_axis:
                continue
            stride = -(-time_steps // _MAX_TIME_STEPS)
            if (share := _padding_share(grid[:_MAX_PADDING_SAMPLES, ::stride])) is not None:
                return TokenCounts(grid.size, round(grid.size * (1 - share)))
            if unpadded is None and array.ndim == 2 and array.dtype.kind != "f":
                unpadded = TokenCounts(grid.size, grid.size)
    return unpadded


def _sample_by_time_views(array: Any) -> list[Any]:
    """Return the two-dimensional views of an array that may have a row for each sample and a column for each step."""
    if array.ndim == 2:
        grids = [array]
    elif array.dtype.kind == "f":  # frames of features, with time as the second axis or the third
        grids = [array[:, :, array.shape[2] // 2], array[:, array.shape[1] // 2]]
    else:  # an integer array of three axes is a mask or an image
        grids = []
    return [grid for grid in grids if grid.shape[1] >= _MIN_TIME_STEPS and len(grid) > 1]


def _padding_share(grid: Any) -> float | None:
    """Return the share of a grid that is padding, or None if it has none.

    Padding is one value that fills one end of the rows, to different lengths, and stands nowhere else.
    """
    for rows in (grid, grid[:, ::-1]):
        last_values = rows[:, -1].tolist()
        pad_value = 0 if rows.dtype.kind == "f" else max(set(last_values), key=last_values.count)
        padded_rows = last_values.count(pad_value)
        # A value that stands only in the last place more likely marks the end of a sequence.
        if not padded_rows or rows[:, -2].tolist().count(pad_value) < min(padded_rows, 2):
            continue
        is_pad = rows == pad_value
        pad_lengths = is_pad[:, ::-1].argmin(axis=1)  # 0 for a row of padding alone, which then is not clean
        is_clean = pad_lengths == is_pad.sum(axis=1)
        if is_clean.mean() >= _MIN_CLEAN_ROW_SHARE and pad_lengths.max() > pad_lengths.min():
            return float(pad_lengths.mean()) / int(rows.shape[1])
    return None
