"""Read a batch: find its arrays and lists, fingerprint its samples, and measure its padding.

None of the batch's own code runs, nothing in it changes, and the names of its columns play no part.
"""

from __future__ import annotations

import itertools
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, NamedTuple
from zlib import crc32

from unstall.capture.inspection import objects, versions
from unstall.capture.inspection.batches import BatchWalk
from unstall.capture.inspection.objects import SCALAR_TYPES, is_safe_to_read

# These bound the time for surveying one batch.
_MAX_COLUMNS, _MAX_CHECKED_ITEMS = 300, 16
_PYTHON_NUMBER_BYTES = 8
_WIDE_ELEMENT_BYTES = 4
_TENSOR_ATTRIBUTES = ("layout", "element_size", "shape", "dtype", "numel", "is_cpu", "untyped_storage", "stride")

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


@dataclass
class BatchContents:
    """What could be seen inside one batch."""

    columns: list[Any] = field(default_factory=list)
    """Read-only NumPy views of its arrays in main memory, and its lists of strings or numbers."""
    tensors: int = 0
    bytes: int = 0
    wide_bytes: int = 0
    """The part of `bytes` that is in array elements of 4 bytes or more, which a narrower dtype might hold."""
    opaque: bool = False
    """Whether the batch holds more than could be seen."""

    def add_array_bytes(self, size_bytes: int, element_bytes: int) -> None:
        self.bytes += size_bytes
        if element_bytes >= _WIDE_ELEMENT_BYTES:
            self.wide_bytes += size_bytes


def survey_batch(batch: object) -> BatchContents:
    """Return what a batch holds. Only built-in containers and objects' own fields are read, so a lazy view is not."""
    torch: Any = sys.modules.get("torch")
    numpy: Any = sys.modules.get("numpy")
    contents, walk = BatchContents(), BatchWalk(batch)
    for part in walk:
        value, cls, column = part.value, type(part.value), None
        if issubclass(cls, getattr(torch, "Tensor", ())):
            with torch._C.DisableTorchFunction():  # or each attribute would run a subclass's code
                column = _add_tensor(contents, value)
        elif issubclass(cls, getattr(numpy, "ndarray", ())):
            column = _add_array(contents, value)
        elif cls in SCALAR_TYPES:
            contents.bytes += _scalar_bytes(value)
        elif cls in (list, tuple) and value and _holds_like_scalars(value):
            contents.bytes += len(value) * _scalar_bytes(value[0])
            column = value
        elif value is not None and not issubclass(cls, getattr(numpy, "generic", ())):
            walk.enter(part)
            contents.opaque |= not _is_container(cls)
        if column is not None and len(contents.columns) < _MAX_COLUMNS:
            contents.columns.append(column)
    contents.opaque |= walk.is_cut
    return contents


def select_sample_columns(columns: list[Any], samples: int) -> list[Any]:
    """Return the columns that have one row for each sample. Time-major arrays are turned so that they do."""
    turned = (
        column.swapaxes(0, 1) if len(column) != samples and getattr(column, "ndim", 0) > 1 else column
        for column in columns
    )
    return [column for column in turned if len(column) == samples]


def _is_container(cls: type) -> bool:
    """Return whether such an object holds nothing but its members."""
    is_dataclass = objects.class_attribute(cls, "__dataclass_fields__") is not None
    return issubclass(cls, (dict, list, tuple)) or Mapping in cls.__mro__ or is_dataclass


def _scalar_bytes(value: Any) -> int:
    return len(value) if type(value) in (str, bytes) else _PYTHON_NUMBER_BYTES


def _holds_like_scalars(items: Any) -> bool:
    """Return whether the first items and the last are all strings or numbers of one type."""
    return type(items[0]) in SCALAR_TYPES and len(set(map(type, (*items[:_MAX_CHECKED_ITEMS], items[-1])))) == 1


def _add_array(contents: BatchContents, array: Any) -> Any:
    """Count a NumPy array's bytes. Return it if its values can serve as a column, and otherwise None."""
    ndarray = sys.modules["numpy"].ndarray
    is_subclass = type(array) is not ndarray
    if is_subclass:
        array = ndarray.view(array, ndarray)
    contents.add_array_bytes(array.nbytes, array.itemsize)
    contents.opaque |= array.dtype.hasobject
    return array if not is_subclass and array.ndim and array.size and not array.dtype.hasobject else None


def _add_tensor(contents: BatchContents, tensor: Any) -> Any:
    """Count a tensor and its bytes. Return a NumPy view of its values if they can serve as a column, or else None."""
    contents.tensors += 1
    if not _has_one_plain_buffer(tensor):
        contents.opaque = True
        return None
    contents.add_array_bytes(tensor.element_size() * tensor.numel(), tensor.element_size())
    if not tensor.shape or 0 in tensor.shape:
        return None
    view = _view_tensor_memory(tensor)
    contents.opaque |= view is None
    return view


def _has_one_plain_buffer(tensor: Any) -> bool:
    cls, torch = type(tensor), sys.modules["torch"]
    if not is_safe_to_read(cls, *_TENSOR_ATTRIBUTES) or cls.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return False
    return tensor.layout == torch.strided and not tensor.is_nested and not tensor.is_quantized


def _view_tensor_memory(tensor: Any) -> Any:
    """Return a read-only NumPy array over a tensor's memory, or None if that cannot safely be read.

    After `tensor.numpy()`, the program could not resize the tensor any more.
    """
    numpy, dtype = sys.modules.get("numpy"), tensor.dtype
    if numpy is None or not versions.is_known_version("torch"):
        return None
    if not tensor.is_cpu or dtype.is_complex or tensor._is_zerotensor():
        return None
    storage, element_bytes, shape = tensor.untyped_storage(), tensor.element_size(), tuple(tensor.shape)
    offset = element_bytes * tensor.storage_offset()
    strides = tuple(element_bytes * stride for stride in tensor.stride())
    end = offset + element_bytes + sum(stride * (size - 1) for stride, size in zip(strides, shape, strict=True))
    if end > storage.nbytes() or not (address := storage.data_ptr()):
        return None
    # NumPy has no float of one byte.
    kind = ("f" if element_bytes > 1 else "u") if dtype.is_floating_point else "i"
    interface = {
        "version": 3,
        "data": (address + offset, True),
        "shape": shape,
        "strides": strides,
        "typestr": f"={kind}{element_bytes}",
    }
    return numpy.asarray(SimpleNamespace(__array_interface__=interface, owner=tensor))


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
